"""Rounding to nearest on the CPU: time and memory beside the usual routes.

python benchmarks/speed.py [nf4] [kernel] [depth] [compressed --llm-compressor PYTHON] [inspect]
                           [gguf] [mlx] [mix] [--model ID]

PYTHON is the interpreter of an environment that has llmcompressor. `gguf` needs llama-quantize on
the path.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from processes import BITKILN, machine, run
from synthetic import write_llama

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
COPY = "import shutil, sys; shutil.copytree(sys.argv[1], sys.argv[2])"
MLX_CONVERT = "import sys, mlx_lm; mlx_lm.convert(sys.argv[1], sys.argv[2], quantize=True)"
MODEL_FREE = (
    "import sys; from llmcompressor import model_free_ptq; "
    "model_free_ptq(sys.argv[1], sys.argv[2], scheme=sys.argv[3], device='cpu', max_workers=2, "
    "ignore=['lm_head', 'model.embed_tokens'])"
)


def snapshot(model):
    return snapshot_download(
        model,
        allow_patterns=["*.json", "*.txt", "README.md", "model.safetensors"],
        ignore_patterns=["*/*"],
    )


def ours(source, out, kind):
    return [
        *BITKILN,
        "quantize",
        source,
        "--out",
        out,
        "--type",
        kind,
        "--method",
        "nearest",
        "--no-measure",
        "--device",
        "cpu",
    ]


def in_turn(commands, out, rounds):
    """The median run of each command. The first command runs once before, to warm the caches."""
    runs = {name: [] for name in commands}
    for name in [next(iter(commands)), *[*commands] * rounds]:
        runs[name].append(run(commands[name]))
        shutil.rmtree(out)
    medians = {
        name: sorted(found[-rounds:], key=lambda r: r.seconds)[rounds // 2]
        for name, found in runs.items()
    }
    base = next(iter(medians.values())).seconds
    for name, result in medians.items():
        print(f"  {name}: {result} ({result.seconds / base:.1f} times bitkiln's time)", flush=True)


def nf4(scratch, options):
    source, out = snapshot(options.model), scratch / "out"
    commands = {
        "bitkiln": ours(source, out, "nf4"),
        "stock": [sys.executable, Path(__file__).with_name("stock.py"), source, out],
        "plain copy of the source": [sys.executable, "-c", COPY, source, out],
    }
    in_turn(commands, out, options.rounds)


def compressed(scratch, options):
    source, out = snapshot(options.model), scratch / "out"
    for kind, scheme in (("w4a16", "W4A16"), ("fp8", "FP8_DYNAMIC")):
        commands = {
            f"bitkiln {kind}": ours(source, out, kind),
            "model_free_ptq": [options.llm_compressor, "-c", MODEL_FREE, source, out, scheme],
        }
        in_turn(commands, out, options.rounds)


def gguf(scratch, options):
    """llama-quantize is handed a 16-bit file, whose making is not counted."""
    source, out = snapshot(options.model), scratch / "out"
    run(ours(source, scratch / "dense", "gguf_f16"))
    (dense,) = (scratch / "dense").glob("*.gguf")
    script = 'mkdir "$2" && exec llama-quantize "$1" "$2/model.gguf" Q4_K_M "$3"'
    commands = {
        "bitkiln q4_k_m": ours(source, out, "q4_k_m"),
        "llama-quantize": ["sh", "-c", script, "sh", dense, out, os.cpu_count()],
    }
    in_turn(commands, out, options.rounds)


def mlx(scratch, options):
    source, out = snapshot(options.model), scratch / "out"
    commands = {
        "bitkiln mlx4": ours(source, out, "mlx4"),
        "mlx_lm.convert": [sys.executable, "-c", MLX_CONVERT, source, out],
    }
    in_turn(commands, out, options.rounds)


def kernel(scratch, options):
    from bitsandbytes import functional

    from bitkiln.formats.bitsandbytes.codecs import FourBitGrid, code_book
    from bitkiln.numerics.rounding import pack_nibbles

    weight = (0.02 * torch.randn(8192, 2048)).bfloat16()

    def fused():
        codes = FourBitGrid("nf4", 64, False, weight).nearest(weight).codes
        return pack_nibbles(codes, code_book("nf4")[1], first_high=True)

    def stock():
        return functional.quantize_4bit(weight, quant_type="nf4")[0].view(-1)

    if not torch.equal(fused(), stock()):
        raise SystemExit("The codes differ.")
    rates = [weight.numel() / _median_seconds(function) / 1e6 for function in (fused, stock)]
    print(f"  {rates[0]:.0f} and {rates[1]:.0f} M weights/s: {rates[0] / rates[1]:.0f} times")


def _median_seconds(function):
    times = []
    for _ in range(7):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def depth(scratch, options):
    growth(
        scratch, lambda source, layers: ours(write_llama(source, layers), scratch / "out", "nf4")
    )


def mix(scratch, options):
    """The backward walk's memory, on a narrow model with the real one's tokenizer."""

    def command(source, layers):
        write_llama(source, layers, hidden=256, intermediate=1024)
        for file in Path(snapshot(options.model)).glob("tokenizer*"):
            shutil.copy(file, source)
        return [*ours(source, scratch / "out", "mlx"), "--size", f"{8 + 0.6 * layers:.1f}MB"]

    growth(scratch, command)


def growth(scratch, command):
    peaks = []
    for layers in (4, 40):
        result = run(command(scratch / "source", layers))
        print(f"  {layers} layers: {result}", flush=True)
        peaks.append(result.peak_bytes)
        for folder in ("source", "out"):
            shutil.rmtree(scratch / folder)
    print(f"  peak memory grows by {peaks[1] / peaks[0] - 1:.1%}")


def inspect(scratch, options):
    """From the Hub, with an empty cache."""
    script = (
        "import time, bitkiln, bitkiln.commands.inspect.summary, bitkiln.storage.hub.repo; "
        "start = time.perf_counter(); "
        f"bitkiln.inspect({MODEL!r}); print(time.perf_counter() - start)"
    )
    result = run(["env", f"HF_HUB_CACHE={scratch}", sys.executable, "-c", script])
    print(f"  {float(result.stdout):.2f} s beyond start-up, {result.seconds:.1f} s in all")


def main():
    benchmarks = {
        function.__name__: function
        for function in (nf4, kernel, depth, mix, compressed, gguf, mlx, inspect)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["nf4", "kernel", "depth", "inspect"])
    parser.add_argument("--llm-compressor", default=sys.executable)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    print(machine())
    for name in options.names:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](Path(scratch), options)


if __name__ == "__main__":
    main()
