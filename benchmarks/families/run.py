"""Quantize a stand-in of each family to each type, and see which runtimes load the outputs.

python benchmarks/families/run.py VLLM_PYTHON [NAME ...] [--write]
python benchmarks/families/run.py --offered

VLLM_PYTHON is the Python of an environment that has vLLM. `--write` stores the results in the table
of docs/families.md, and in the record from which plans say whether an output loads in vLLM.
`--offered` needs no vLLM, and rewrites only the columns for llama.cpp and MLX.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import stand_ins

import bitkiln
from bitkiln.formats.vllm import checked
from bitkiln.inputs.text import windows
from bitkiln.model.skeleton import Skeleton

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs/families.md"
TYPES = ("w4a16", "fp8", "fp8_block", "nvfp4", "nf4", "int8")
OTHERS = {"llama.cpp": "q8_0", "MLX": "mlx4"}
HEADER = ["Family", *TYPES, *OTHERS, "Calibrates"]


class Vllm:
    def __init__(self, python):
        self.process = subprocess.Popen(
            [python, "-E", HERE / "vllm_loader.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.version = self._answer()

    def fault(self, *paths):
        print(*paths, sep="\t", file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        for line in self.process.stdout:
            if line.startswith("verdict:"):
                return line.removeprefix("verdict:").strip()
        raise SystemExit("vllm_loader.py has stopped. Run it by hand to see why.")


def needs_of(family, source, vllm):
    """Which of the maker's settings and tensor names vLLM fails without."""
    path = source / "config.json"
    whole, settings = path.read_text(encoding="utf-8"), []
    for name in [*family.published, *family.towers]:
        config = json.loads(whole)
        for section in (config, config.get("text_config", {})):
            section.pop(name, None)
        path.write_text(json.dumps(config), encoding="utf-8")
        settings += [name] * bool(vllm.fault(source))
    path.write_text(whole, encoding="utf-8")
    plain = replace(family, renamed={})
    misnamed = family.renamed and vllm.fault(stand_ins.save(plain, source.with_name("plain")))
    needs = {"config": settings, "keys": list(family.renamed.values()) if misnamed else []}
    return {kind: names for kind, names in needs.items() if names}


def try_type(source, kind, vllm, dense_fault):
    """The table's cell, and vLLM's verdict. transformers is judged by the plan's rehearsal."""
    out = source.with_name(kind)
    try:
        with patch.object(checked, "verdict", return_value=True):
            report = bitkiln.quantize(source, out=out, type=kind, measure=False)
    except bitkiln.BitkilnError as error:
        print(f"  {kind}: {error}")
        return "no", None
    untested = any("untested" in note for note in report.notes)
    runtimes = ["T?" if untested else "T"] * ("transformers" in report.loads_in)
    if not (fault := vllm.fault(out)):
        return " ".join([*runtimes, "V"]), True
    print(f"  {kind} in vLLM: {fault}")
    # A stand-in that does not load dense shows nothing.
    if dense_fault():
        print(f"  dense in vLLM: {dense_fault()}")
        return " ".join([*runtimes, "V?"]) if runtimes else "no", None
    return " ".join(runtimes) or "no", False


def calibrates(source, kind):
    """Whether the walk passes its rehearsal, and a calibration on a little text then runs."""
    with patch.multiple(windows, WINDOW=64, CALIBRATION_WINDOWS=4):
        try:
            options = {"type": kind, "method": "calibrated", "measure": False}
            report = bitkiln.quantize(source, out=source.with_name("calibrated"), **options)
        except bitkiln.BitkilnError as error:
            print(f"  calibrated: {error}")
            return False
    return not any("one block at a time" in note for note in report.notes)


def offered(source):
    kinds = bitkiln.plan(source, type="none", measure=False).types
    return ["yes" if kind in kinds else "no" for kind in OTHERS.values()]


def write_offered():
    page = PAGE.read_text(encoding="utf-8")
    for family in stand_ins.FAMILIES:
        old = re.search(rf"^\| {re.escape(family.name)} \|.*\n", page, re.MULTILINE)[0]
        cells = old[2:-3].split(" | ")
        with tempfile.TemporaryDirectory() as scratch:
            cells[-3:-1] = offered(stand_ins.save(family, Path(scratch, "source")))
        page = page.replace(old, line(cells))
    PAGE.write_text(page, encoding="utf-8")


def try_family(family, vllm):
    """Its name in the record, its row, vLLM's verdict on each type, and what vLLM needs."""
    with tempfile.TemporaryDirectory() as scratch:
        source = stand_ins.save(family, Path(scratch, "source"))
        skeleton = Skeleton(json.loads((source / "config.json").read_bytes()), "BF16")
        dense_fault = cache(partial(vllm.fault, source))
        results = {kind: try_type(source, kind, vllm, dense_fault) for kind in TYPES}
        loads = {kind: found for kind, (_, found) in results.items() if found is not None}
        needs = needs_of(family, source, vllm) if any(loads.values()) else {}
        others = offered(source)
        made = [kind for kind, (cell, _) in results.items() if cell != "no"]
        with patch.object(checked, "verdict", return_value=True):
            walks = bool(made) and calibrates(source, made[0])
    row = [family.name, *(cell for cell, _ in results.values()), *others, "yes" if walks else "no"]
    return checked.family_of(skeleton), row, {"families": loads, "needs": needs}


def line(cells):
    return f"| {' | '.join(cells)} |\n"


def write(name, row, found, version):
    record, sections = json.loads(checked.RECORD.read_bytes()), [f'"vllm": "{version}"']
    for section, entry in found.items():
        entries = sorted((record[section] | {name: entry}).items())
        lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries if v)
        sections.append(f'"{section}": {{\n{lines}\n}}')
    checked.RECORD.write_text(f"{{{', '.join(sections)}}}\n", encoding="utf-8")
    page = PAGE.read_text(encoding="utf-8")
    table = re.search(r"^\| Family .*\n(\|.*\n)*", page, re.MULTILINE)[0]
    rows = {old.split(" | ")[0][2:]: old for old in table.splitlines(keepends=True)[2:]}
    rows[row[0]] = line(row)
    ordered = (rows.get(family.name, "") for family in stand_ins.FAMILIES)
    new = "".join([line(HEADER), "|---" * len(HEADER) + "|\n", *ordered])
    PAGE.write_text(page.replace(table, new), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", nargs="?")
    parser.add_argument("--offered", action="store_true")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_intermixed_args()
    if options.offered:
        write_offered()
        return
    if not options.python:
        parser.error("Give VLLM_PYTHON or --offered.")
    vllm = Vllm(options.python)
    with vllm.process:
        for family in stand_ins.FAMILIES:
            if not options.names or family.name in options.names:
                name, row, found = try_family(family, vllm)
                print(line(row), end="", flush=True)
                if options.write:
                    write(name, row, found, vllm.version)


if __name__ == "__main__":
    main()
