"""How many operations a GPU would launch for one block of a large model.

The block runs for real at a fraction of its width, since its passes launch as much at any width.
Each call of the solver is counted at the full width, on tensors that have no values.
"""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import gpu_block
from bitkiln.calibration import experts, matrices
from bitkiln.formats.compressed_tensors.codecs import Integer
from bitkiln.numerics import gpu, matmul, rounding
from bitkiln.numerics.solver import heads, solve, statistics

NARROW = 32
META = torch.device("meta")


class WithoutValues(gpu_block.Operations):
    """Every check passes, and no factoring fails."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self.counts["item"] += 1
            return {torch.bool: True, torch.float32: 1.0}.get(args[0].dtype, 0)
        return super().__torch_dispatch__(func, types, args, kwargs)


def operations(name, codec, monkeypatch):
    counter, known = WithoutValues(), {}

    def at_full_width(layers, gradients=()):
        first = layers[0]
        key = len(layers), *(weight.shape for weight in first.weights)
        if key not in known:
            with _disable_current_modes():
                wide = [widened(layer, codec) for layer in layers]
                samples = [torch.empty(2048, len(w), device=META) for w in wide[0].weights]
            before = counter.counts.copy()
            if any(sample is not None for sample in gradients):
                solve.solve(wide[0].weights, wide[0].grids, wide[0].statistics, samples)
            else:
                solve.solve_batch(wide)
            known[key] = counter.counts - before
        else:
            counter.counts += known[key]
        with _disable_current_modes():
            return [[g.nearest(w) for w, g in zip(*pair, strict=True)] for pair in pairs(layers)]

    monkeypatch.setattr(matrices, "solve_batch", at_full_width)
    monkeypatch.setattr(matrices, "solve", lambda *a: at_full_width([solve.Layer(*a[:3])], a[3])[0])
    monkeypatch.setattr(solve, "find_directions", lambda *arguments: None)
    monkeypatch.setattr(solve, "find_heads", heads_that_gain)
    monkeypatch.setattr(rounding, "fused", lambda tensor: False)
    monkeypatch.setattr(matmul, "_ONEDNN", False)
    monkeypatch.setattr(matmul, "fast_at_bf16", lambda device: True)
    monkeypatch.setattr(gpu, "takes", lambda tensor: tensor.is_meta)
    monkeypatch.setattr(gpu, "launch", counter.launch)
    tile = statistics._tile(torch.empty(0, device=META))
    monkeypatch.setattr(statistics, "_tile", lambda gram: tile // (1 if gram.is_meta else NARROW))
    monkeypatch.setattr(experts, "EXPERT_BATCH_VALUES", experts.EXPERT_BATCH_VALUES // NARROW**2)
    monkeypatch.setattr(experts, "FEWEST_EXPERT_TOKENS", 0)
    narrow, more = Integer(4, 8, "BF16"), gpu_block.takes_more_text(codec)
    with (
        gpu_block.loaded_block(name, narrow, torch.device("cpu"), NARROW, 32, more) as calibrate,
        counter,
    ):
        solved = calibrate()
    assert known and not solved.fallback_layers and not solved.starved_experts
    return counter.counts


def heads_that_gain(samples, steps):
    """Finding them takes values, and as many operations for two heads as for all."""
    with _disable_current_modes():
        uneven = torch.randn(len(samples), 8) @ torch.randn(8, 256)
    found = heads.find_heads(uneven, uneven.new_ones(256))
    return heads.Heads(found.order.to(META), found.feedback.to(META))


def pairs(layers):
    return ((layer.weights, layer.grids) for layer in layers)


def widened(layer, codec):
    def wide(tensor):
        return (
            None if tensor is None else torch.empty([n * NARROW for n in tensor.shape], device=META)
        )

    seen, weights = layer.statistics, list(map(wide, layer.weights))
    sums = map(wide, (seen.gram, seen.cross, seen.output_cross))
    grids = [codec.grid(weight, lambda: 1.0) for weight in weights]
    return solve.Layer(weights, grids, statistics.Statistics(*sums, tokens=16384))


@pytest.mark.parametrize(
    ("name", "codec", "limit"),
    [
        ("llama", "int4", 20_000),
        ("qwen", "int4", 50_000),
        *(
            pytest.param(name, codec, limit, marks=pytest.mark.slow)
            for name, limit in (("llama", 20_000), ("qwen", 50_000))
            for codec in ("mlx4", "nvfp4", "Q4_K")
        ),
    ],
)
def test_a_block_takes_few_operations(name, codec, limit, monkeypatch):
    counts = operations(name, gpu_block.CODECS[codec], monkeypatch)
    print(f"{counts.total():,} operations")
    assert counts["round_in_turn"] and counts["refit_panel"] and counts["search_groups"]
    assert counts.total() < limit


@pytest.mark.slow
def test_the_benchmark_runs_without_the_formats_libraries():
    absent = ("bitsandbytes", "compressed_tensors", "gguf", "gradio", "peft", "pydantic")
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); "
        "import gpu_block; gpu_block.main()"
    )
    options = ["llama", "--device", "cpu", "--narrow", "32", "--codec", "mlx4"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", script, *options], env=env, capture_output=True)
    assert b"operations; 32 blocks take" in done.stdout, done.stderr.decode()[-2000:]
