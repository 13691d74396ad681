"""Making an output, by bitkiln or a peer. Each maker gives the CPU seconds that it took."""

import os
import random
import sys
from importlib.resources import files
from pathlib import Path

from figures.tables import recorded
from processes import BITKILN, run

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
WINDOWS = 32
AUTO_ROUND = "auto-round==0.16.1"
HERE = Path(__file__).parent


def bitkiln(model, out, *options):
    command = [*BITKILN, "quantize", model, "--out", out, "--overwrite", "--json", *options]
    return run(command, ONE_THREAD)


def in_windows(program, model, *options):
    return run([program, "-m", model, "-c", 512, "-b", 512, "-t", 1, *options])


def dense_file(model, folder):
    if not any((folder / "dense").glob("*.gguf")):
        bitkiln(model, folder / "dense", "--type", "gguf_f16", "--no-measure")
    return next((folder / "dense").glob("*.gguf"))


def calibration_text(folder):
    """The peers read bitkiln's own text, so that the text favours nobody."""
    texts = sorted((files("bitkiln") / "inputs/texts/calibration").iterdir(), key=str)
    paragraphs = [part for text in texts for part in text.read_text("utf-8").split("\n\n")]
    random.Random(0).shuffle(paragraphs)
    (text := folder / "calibration.txt").write_text("\n\n".join(paragraphs), "utf-8")
    return text


def of_types(model, kinds, by, out, *options):
    method = ("--method", by) * (by != "default")
    return bitkiln(model, out, "--type", ",".join(kinds), *method, *options)


def by_method(asked, out):
    return of_types(asked.model, [asked.type], asked.by, out).cpu_seconds


def by_mix(asked, out):
    size = recorded()[asked._replace(by="default")]["bytes"]
    return bitkiln(asked.model, out, "--type", "gguf", "--size", size).cpu_seconds


def by_llama_cpp(asked, out):
    """One importance matrix serves a model's types, and its time counts for each."""
    dense = dense_file(asked.model, out.parent)
    matrix, seconds = out.parent / "matrix.gguf", out.parent / "matrix.seconds"
    if not seconds.exists():
        options = ("-f", calibration_text(out.parent), "--chunks", WINDOWS, "--no-ppl")
        seconds.write_text(
            str(in_windows("llama-imatrix", dense, *options, "-o", matrix).cpu_seconds)
        )
    out.mkdir(exist_ok=True)
    done = run(["llama-quantize", "--imatrix", matrix, dense, out / "peer.gguf", asked.type, 1])
    return float(seconds.read_text()) + done.cpu_seconds


def by_bitsandbytes(asked, out):
    command = [sys.executable, HERE.parent / "stock.py", asked.model, out, asked.type]
    return run(command, ONE_THREAD).cpu_seconds


def by_mlx_lm(asked, out):
    options = ("--mlx-path", out, "-q", "--q-bits", asked.type.removeprefix("mlx"))
    command = [sys.executable, "-m", "mlx_lm", "convert", "--hf-path", asked.model, *options]
    return run(command, ONE_THREAD).cpu_seconds


def by_auto_round(asked, out):
    """It is installed apart, since transformers behaves otherwise where it finds that package."""
    library = out.parent / "auto-round-library"
    if not library.exists():
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", library]
        run([*pip, AUTO_ROUND, "py-cpuinfo"])
    given = asked.model, asked.type, calibration_text(out.parent), WINDOWS, out
    command = [sys.executable, HERE / "tuned_gguf.py", *given]
    return run(command, ONE_THREAD | {"PYTHONPATH": str(library)}).cpu_seconds


MAKERS = {
    "mix": by_mix,
    "llama.cpp": by_llama_cpp,
    "bitsandbytes": by_bitsandbytes,
    "mlx-lm": by_mlx_lm,
    "auto-round": by_auto_round,
}


def make(asked, out):
    return MAKERS.get(asked.by, by_method)(asked, out)
