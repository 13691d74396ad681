"""KL divergence of each type and method on a text file, through the stock loader.

python benchmarks/quality.py TEXT [TEXT ...] [--model ID] [--rows stock nf4 nf4:calibrated ...]

A row is `stock`, a type, `type:calibrated`, or `mlx_lm:BITS` for mlx-lm's converter. MLX outputs
are dequantized by mlx-lm. Each row is made by a process of its own, whose time and memory are shown
beside the plan's estimate. A calibrated row's time is also given in dense fp32 passes over as many
tokens, by the clock and by CPU time. KL is over 8 evenly spaced windows of 512 tokens of each text.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers as tf

import bitkiln
from processes import BITKILN, machine, run

WINDOW, WINDOWS = 512, 8
ROWS = ["stock", "nf4", "nf4:calibrated", "fp4", "fp4:calibrated", "int8", "w4a16"]
ROWS += ["w4a16:calibrated", "nvfp4", "nvfp4:calibrated", "w8a16", "fp8"]
MLX_CONVERT = [sys.executable, "-m", "mlx_lm", "convert", "--hf-path"]


def load_fp32(source):
    """fp8 and int8 are loaded without their rounding of activations."""
    config = getattr(tf.AutoConfig.from_pretrained(source), "quantization_config", {})
    if config.get("mode") == "affine":
        with tempfile.TemporaryDirectory() as scratch:
            run([*MLX_CONVERT, source, "--mlx-path", f"{scratch}/dense", "--dequantize"])
            return load_fp32(f"{scratch}/dense")
    options = {}
    if config.get("quant_method") == "compressed-tensors":
        options["quantization_config"] = tf.CompressedTensorsConfig(dequantize=True)
    model = tf.AutoModelForCausalLM.from_pretrained(source, device_map="cpu", **options)
    if config.get("quant_method") == "bitsandbytes":
        model = model.dequantize()
    return torch.nn.Module.float(model).eval()


def windows(model, text):
    ids = tf.AutoTokenizer.from_pretrained(model)(
        text.read_text("utf-8"), return_tensors="pt", verbose=False
    ).input_ids
    step = (ids.shape[1] - WINDOW) // WINDOWS
    return [ids[:, n * step : n * step + WINDOW] for n in range(WINDOWS)]


def log_probabilities(model, batches):
    for ids in batches:
        yield model(ids, use_cache=False).logits[0].log_softmax(-1)


def divergence(expected, found):
    pairs = zip(expected, found, strict=True)
    return sum((p.exp() * (p - q)).sum(-1).mean().item() for p, q in pairs) / len(expected)


def make(model, row, out):
    """Gives the process's figures, with the plan and the report where it is ours."""
    if row == "stock":
        return run([sys.executable, Path(__file__).with_name("stock.py"), model, out]), None, None
    kind, _, method = row.partition(":")
    if kind == "mlx_lm":
        return run([*MLX_CONVERT, model, "--mlx-path", out, "-q", "--q-bits", method]), None, None
    plan = bitkiln.plan(model, type=kind, method=method, measure=False, device="cpu")
    options = [*plan.recipe.arguments(), "--no-measure", "--device", "cpu", "--json"]
    made = run([*BITKILN, "quantize", model, "--out", out, *options])
    return made, plan, json.loads(made.stdout)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", nargs="+", default=ROWS)
    parser.add_argument("--keep", type=Path, help="A folder to leave the outputs in.")
    options = parser.parse_args()
    tf.logging.disable_progress_bar()
    texts = [windows(options.model, text) for text in options.texts]
    original = load_fp32(options.model)
    original(texts[0][0])
    seconds = cpu_seconds = 0

    def timed(ids, **options):
        nonlocal seconds, cpu_seconds
        start, cpu = time.perf_counter(), time.process_time()
        output = original(ids, **options)
        seconds += (time.perf_counter() - start) / tokens
        cpu_seconds += (time.process_time() - cpu) / tokens
        return output

    tokens = WINDOW * WINDOWS * len(texts)
    expected = [list(log_probabilities(timed, batches)) for batches in texts]
    original = None
    print(f"{options.model} on {machine()}")
    names = " | ".join(f"KL on {text.name}" for text in options.texts)
    print(f"| Row | Bits per weight | {names} | Process | Estimate | Dense passes |", flush=True)
    for row in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(options.keep or scratch) / row.replace(":", "-")
            made, plan, report = make(options.model, row, out)
            model = load_fp32(out)
            found = [
                divergence(p, log_probabilities(model, b))
                for p, b in zip(expected, texts, strict=True)
            ]
            del model
            calibration = report and report["calibration"]
            cells = [
                row,
                f"{bitkiln.inspect(out).bits_per_weight:.2f}",
                *(f"{kl:.3g}" for kl in found),
                str(made),
                f"{plan.seconds():.0f} s, {plan.memory_bytes / 1e9:.2f} GB" if plan else "",
                f"{made.seconds / (seconds * calibration['tokens']):.2f}, "
                f"{made.cpu_seconds / (cpu_seconds * calibration['tokens']):.2f} in CPU time"
                if calibration
                else "",
            ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
