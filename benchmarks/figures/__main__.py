"""Makes the runs that figures.json lacks, and then fills the tables and the plot from it.

PYTHONPATH=benchmarks python -m figures [--only PATTERN] [--work FOLDER]

Delete a result, or the file, to make it again. llama.cpp's programs must be on the path. Each run
takes one thread, so two of these commands can work side by side on different models.
"""

import argparse
import json
import platform
import re
import shutil
from importlib.metadata import version
from pathlib import Path

import torch
from filelock import FileLock

from figures import judges, makers, plot
from figures.tables import DATA, TABLES, recorded, runs
from processes import machine, run


def circumstances():
    said = run(["llama-perplexity", "--version"])
    return {
        "commit": run(["git", "rev-parse", "--short", "HEAD"]).stdout.strip(),
        "processor": machine(),
        "python": platform.python_version(),
    }, {
        "llama.cpp": re.search(r"version: (.+)", said.stdout + said.stderr)[1],
        "auto-round": makers.AUTO_ROUND.partition("==")[2],
        "bitsandbytes": version("bitsandbytes"),
        "mlx-lm": version("mlx-lm"),
    }


def results_of(asked, lacking, out):
    """With it come all other types that the same job can make."""
    if asked.judge == "runtime":
        seconds = round(makers.make(asked, out))
        return {asked: judges.in_runtime(asked.model, out) | {"cpu_seconds": seconds}}
    kinds = [other.type for other in lacking if other._replace(type=asked.type) == asked]
    found = judges.OF_MANY_TYPES[asked.judge](asked.model, kinds, asked.by, out)
    return {asked._replace(type=kind): {"loss": loss} for kind, loss in found.items()}


def record(new, work):
    with FileLock(work / "figures.lock"):
        results = recorded() | new
        lines = ",\n".join(json.dumps(results[asked]) for asked in runs() if asked in results)
        DATA.write_text(f"[\n{lines}\n]\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="To be found in `model type by judge`.")
    parser.add_argument("--work", type=Path, default=Path("bitkiln-output/figures"))
    options, (now, versions) = parser.parse_args(), circumstances()
    torch.set_num_threads(1)
    wanted = [asked for asked in runs() if re.search(options.only, " ".join(asked))]
    while lacking := [asked for asked in wanted if asked not in recorded()]:
        asked = lacking[0]
        out = options.work / asked.model.replace("/", "--") / "-".join(asked[1:])
        shutil.rmtree(out, ignore_errors=True)
        out.parent.mkdir(parents=True, exist_ok=True)
        peer = {"version": versions[asked.by]} if asked.by in versions else {}
        found = results_of(asked, lacking, out).items()
        record({own: own._asdict() | result | now | peer for own, result in found}, options.work)
        print(*found, sep="\n", flush=True)
        shutil.rmtree(out)
    if set(runs()) <= set(results := recorded()):
        for table in TABLES:
            table.fill(results)
        plot.draw(results)


if __name__ == "__main__":
    main()
