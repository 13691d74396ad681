"""Holds both calibrating methods to recorded figures. Run it after a change to the solver or text.

python benchmarks/quality_check.py [--record] [--keep FOLDER]

Small real models of three families go through the `bitkiln` command. Each figure is a share of
plain rounding's KL, through the stock loader, on bitkiln's measuring text. It fails if one is
more than 15% above its record: another processor moves a figure by up to 7%.
"""

import argparse
import json
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import torch
import transformers as tf

from processes import BITKILN, machine, run
from quality import divergence, load_fp32, log_probabilities, windows

RECORD = Path(__file__).with_suffix(".json")
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "EleutherAI/pythia-160m")
METHODS = ("quick", "calibrated")
TOLERANCE = 1.15


@torch.no_grad()
def shares_of(model, text, folder):
    batches, found = windows(model, text), {}
    expected = list(log_probabilities(load_fp32(model), batches))
    for method in ("nearest", *METHODS):
        out = folder / f"{model.rpartition('/')[2]}-{method}"
        options = ["--type", "nf4", "--method", method, "--no-measure", "--device", "cpu"]
        run([*BITKILN, "quantize", model, "--out", out, "--overwrite", *options])
        found[method] = divergence(expected, log_probabilities(load_fp32(out), batches))
    return {method: round(found[method] / found["nearest"], 3) for method in METHODS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="Take these as the new figures.")
    parser.add_argument("--keep", type=Path, help="A folder to leave the outputs in.")
    options = parser.parse_args()
    tf.logging.disable_progress_bar()
    recorded = {} if options.record else json.loads(RECORD.read_text())["shares"]
    shares, worse = {}, False
    with tempfile.TemporaryDirectory() as scratch:
        parts = sorted((files("bitkiln.inputs") / "texts/measure").iterdir(), key=str)
        text = Path(scratch, "text.txt")
        text.write_text("\n".join(part.read_text("utf-8") for part in parts), "utf-8")
        for model in MODELS:
            shares[model] = shares_of(model, text, options.keep or Path(scratch))
            for method, share in shares[model].items():
                before = share if options.record else recorded[model][method]
                worse |= (failed := share > TOLERANCE * before)
                verdict = "WORSE" if failed else "ok"
                print(f"{model} {method}: {share}, recorded {before}, {verdict}", flush=True)
    if options.record:
        RECORD.write_text(json.dumps({"machine": machine(), "shares": shares}, indent=2) + "\n")
    return int(worse)


if __name__ == "__main__":
    sys.exit(main())
