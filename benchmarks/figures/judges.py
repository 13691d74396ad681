"""An output's loss: its KL in its runtime or by `bitkiln compare`, or the figure on its card."""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch

from figures.makers import ONE_THREAD, bitkiln, dense_file, in_windows, of_types
from processes import BITKILN, run
from quality import divergence, load_fp32, log_probabilities, windows

WINDOWS = 12
OPENING, SHORT_OPENING = 2600, 430


def openings(length):
    """Of the longest topics of Python's help."""
    return [topic[:length] for topic in sorted(set(topics.values()), key=len)[-WINDOWS:]]


def scored_text(folder):
    (text := folder / "scored.txt").write_text("\n".join(openings(OPENING)), "utf-8")
    return text


def in_llama_cpp(model, file, folder):
    if not (logits := folder / "logits").exists():
        partial = logits.with_suffix(".partial")
        options = ("-f", scored_text(folder), "--chunks", WINDOWS, "--kl-divergence-base", partial)
        in_windows("llama-perplexity", dense_file(model, folder), *options)
        partial.rename(logits)
    done = in_windows("llama-perplexity", file, "--kl-divergence", "--kl-divergence-base", logits)
    mean, error = re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", done.stdout + done.stderr).groups()
    return {"bytes": file.stat().st_size, "loss": float(mean), "error": float(error)}


@torch.no_grad()
def in_transformers(model, out, folder):
    batches = windows(model, scored_text(folder))
    expected = list(log_probabilities(load_fp32(model), batches))
    size = sum(file.stat().st_size for file in out.glob("*.safetensors"))
    if "quantization" in json.loads((out / "config.json").read_text()):
        # mlx-lm's own dense copy names experts in a way that transformers does not read.
        bitkiln(out, out := out / "dense", "--type", "none", "--dtype", "fp32", "--no-measure")
    return {"bytes": size, "loss": divergence(expected, log_probabilities(load_fp32(out), batches))}


def in_runtime(model, out):
    if file := next(out.rglob("*.gguf"), None):
        return in_llama_cpp(model, file, out.parent)
    return in_transformers(model, out, out.parent)


def together(model, kinds, by, out, measure):
    """The reports of one job for all of these types, which share the original's passes."""
    first = json.loads(of_types(model, kinds, by, out, measure).stdout)
    return [first, *first.get("others", ())]


def on_cards(*job):
    return {r["recipe"]["type"]: loss_of(r["quality"]) for r in together(*job, "--measure")}


def by_compare(model, kinds, by, out):
    """On a short text, since there are many types."""
    reports = together(model, kinds, by, out, "--no-measure")
    (text := out / "short.txt").write_text("\n".join(openings(SHORT_OPENING)), "utf-8")
    outputs = [Path(report["path"], report.get("file") or "") for report in reports]
    done = run([*BITKILN, "compare", model, *outputs, "--text", text, "--json"], ONE_THREAD)
    pairs = zip(reports, json.loads(done.stdout)["results"], strict=True)
    return {report["recipe"]["type"]: result["kl"] for report, result in pairs}


def loss_of(quality):
    if quality["kl"] is not None:
        return quality["kl"]
    return 1 - (quality["rank_correlation"] if quality["cosine"] is None else quality["cosine"])


OF_MANY_TYPES = {"card": on_cards, "compare": by_compare}
