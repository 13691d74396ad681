"""The default GGUF beside llama.cpp's best, on models and a text that chose no constant.

python benchmarks/held_out.py [--work FOLDER]

It adds what held_out.json lacks, and fills the README's table. Delete that file to start afresh.
llama.cpp's programs must be on the path. Everything runs on one thread.
"""

import argparse
import json
import os
import platform
import random
import re
import shutil
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

from processes import BITKILN, machine, run
from tables import DATA, fill_readme

MODELS = ("allenai/OLMo-2-0425-1B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct")
TYPE = "q4_k_m"
SCORED_WINDOWS, MATRIX_WINDOWS = 12, 32
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}


def bitkiln(model, out, *options):
    done = run([*BITKILN, "quantize", model, "--out", out, "--overwrite", *options], ONE_THREAD)
    return next(out.glob("*.gguf")), done.cpu_seconds


def in_windows(program, model, *options):
    return run([program, "-m", model, "-c", 512, "-b", 512, "-t", 1, *options])


def by_default(model, dense, folder):
    return bitkiln(model, folder / TYPE, "--type", TYPE)


def by_llama_cpp(model, dense, folder):
    """With an importance matrix from bitkiln's own text, so that the text favours neither."""
    texts = sorted((files("bitkiln") / "inputs/texts/calibration").iterdir(), key=str)
    paragraphs = [part for text in texts for part in text.read_text("utf-8").split("\n\n")]
    random.Random(0).shuffle(paragraphs)
    text, matrix, out = (folder / name for name in ("matrix.txt", "matrix.gguf", "peer.gguf"))
    text.write_text("\n\n".join(paragraphs), "utf-8")
    options = ("-f", text, "--chunks", MATRIX_WINDOWS, "--no-ppl", "-o", matrix)
    runs = [in_windows("llama-imatrix", dense, *options)]
    runs.append(run(["llama-quantize", "--imatrix", matrix, dense, out, TYPE, 1]))
    return out, sum(one.cpu_seconds for one in runs)


MAKERS = {"default": by_default, "llama.cpp": by_llama_cpp}


def reference(model, folder):
    """The 16-bit file, and its logits on the openings of the longest topics of Python's help."""
    dense, _ = bitkiln(model, folder / "dense", "--type", "gguf_f16", "--no-measure")
    longest = sorted(set(topics.values()), key=len)[-SCORED_WINDOWS:]
    text, logits = folder / "scored.txt", folder / "logits"
    text.write_text("\n".join(topic[:2600] for topic in longest), "utf-8")
    options = ("-f", text, "--chunks", SCORED_WINDOWS, "--kl-divergence-base", logits)
    in_windows("llama-perplexity", dense, *options)
    return dense, logits


def divergence(file, logits):
    done = in_windows("llama-perplexity", file, "--kl-divergence", "--kl-divergence-base", logits)
    mean, error = re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", done.stdout + done.stderr).groups()
    return {"kl": float(mean), "kl_error": float(error)}


def circumstances():
    version = run(["llama-perplexity", "--version"])
    return {
        "commit": run(["git", "rev-parse", "--short", "HEAD"]).stdout.strip(),
        "processor": machine(),
        "python": platform.python_version(),
        "llama.cpp": re.search(r"version: (.+)", version.stdout + version.stderr)[1],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, default=Path("bitkiln-output"))
    work, now = parser.parse_args().work / "held-out", circumstances()
    rows = json.loads(DATA.read_text()) if DATA.exists() else []
    for model in MODELS:
        made = {row["by"] for row in rows if row["model"] == model}
        if not (lacking := [name for name in MAKERS if name not in made]):
            continue
        folder = work / model.replace("/", "--")
        dense, logits = reference(model, folder)
        for name in lacking:
            file, seconds = MAKERS[name](model, dense, folder)
            row = {"model": model, "type": TYPE, "by": name, "bytes": file.stat().st_size}
            rows.append(row | divergence(file, logits) | {"cpu_seconds": round(seconds)} | now)
            DATA.write_text(json.dumps(rows, indent=1) + "\n")
            print(rows[-1], flush=True)
        shutil.rmtree(folder)
    fill_readme(rows)


if __name__ == "__main__":
    main()
