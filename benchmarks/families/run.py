"""Quantize a stand-in of each family to each type, and see which runtimes load the outputs.

python benchmarks/families/run.py VLLM_PYTHON [NAME ...] [--write]

VLLM_PYTHON is the Python of an environment that has vLLM. `--write` stores the results in the table
of docs/families.md, and in the record from which plans say whether an output loads in vLLM.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import bitkiln
import stand_ins
from bitkiln.formats.vllm import checked
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk import supported
from bitkiln.planning.rehearsal import verdicts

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

    def fault(self, folder):
        print(folder, file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        for line in self.process.stdout:
            if line.startswith("verdict:"):
                return line.removeprefix("verdict:").strip()
        raise SystemExit("vllm_loader.py has stopped. Run it by hand to see why.")


def try_type(source, kind, vllm):
    """The table's cell, and vLLM's verdict. transformers is judged by the plan's rehearsal."""
    out = source.with_name(kind)
    try:
        with patch.object(checked, "verdict", return_value=True):
            report = bitkiln.quantize(source, out=out, type=kind, measure=False)
    except bitkiln.BitkilnError as error:
        print(f"  {kind}: {error}")
        return "no", None
    if any("untested" in note for note in report.notes):
        raise SystemExit(f"{report.architecture} could not be rehearsed in {kind}.")
    runtimes = ["T"] * ("transformers" in report.loads_in)
    if not (fault := vllm.fault(out)):
        return " ".join([*runtimes, "V"]), True
    print(f"  {kind} in vLLM: {fault}")
    # A stand-in that does not load dense shows nothing.
    if vllm.fault(source):
        return " ".join([*runtimes, "?"]) if runtimes else "no", None
    return " ".join(runtimes) or "no", False


def try_family(family, vllm):
    """Its name in the record, its row, and vLLM's verdict on each type."""
    with tempfile.TemporaryDirectory() as scratch:
        source = stand_ins.save(family, Path(scratch, "source"))
        skeleton = Skeleton(json.loads((source / "config.json").read_bytes()), "BF16")
        results = {kind: try_type(source, kind, vllm) for kind in TYPES}
        offered = bitkiln.plan(source, type="none", measure=False).types
        walks = not supported.obstacle(skeleton) and verdicts.of_walk(skeleton) == verdicts.Verdict()
    answers = [*(kind in offered for kind in OTHERS.values()), walks]
    row = [family.name, *(cell for cell, _ in results.values())]
    row += ["yes" if answer else "no" for answer in answers]
    loads = {kind: found for kind, (_, found) in results.items() if found is not None}
    return checked.family_of(skeleton), row, loads


def line(cells):
    return f"| {' | '.join(cells)} |\n"


def write(name, row, loads, version):
    record = json.loads(checked.RECORD.read_bytes())["families"] | {name: loads}
    entries = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(record.items()))
    checked.RECORD.write_text(f'{{"vllm": "{version}", "families": {{\n{entries}\n}}}}\n')
    page = PAGE.read_text(encoding="utf-8")
    table = re.search(r"^\| Family .*\n(\|.*\n)*", page, re.MULTILINE)[0]
    rows = {old.split(" | ")[0][2:]: old for old in table.splitlines(keepends=True)[2:]}
    rows[row[0]] = line(row)
    ordered = (rows.get(family.name, "") for family in stand_ins.FAMILIES)
    new = "".join([line(HEADER), "|---" * len(HEADER) + "|\n", *ordered])
    PAGE.write_text(page.replace(table, new), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_intermixed_args()
    vllm = Vllm(options.python)
    with vllm.process:
        for family in stand_ins.FAMILIES:
            if not options.names or family.name in options.names:
                name, row, loads = try_family(family, vllm)
                print(line(row), end="", flush=True)
                if options.write:
                    write(name, row, loads, vllm.version)


if __name__ == "__main__":
    main()
