"""Outputs in vLLM's own loader. docs/families.md says how to set it up."""

import importlib
import os
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

from support import adapters, tiny

pytestmark = pytest.mark.slow
BENCHMARK = Path(__file__).parents[2] / "benchmarks/families"


@pytest.fixture(scope="module")
def benchmark():
    if "BITKILN_VLLM_PYTHON" not in os.environ:
        pytest.skip("BITKILN_VLLM_PYTHON does not name a Python with vLLM. See docs/families.md.")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARK)
        return importlib.import_module("run")


@pytest.fixture(scope="module")
def vllm(benchmark):
    loader = benchmark.Vllm(os.environ["BITKILN_VLLM_PYTHON"])
    with loader.process:
        yield loader


@pytest.fixture
def stand_in(benchmark, tmp_path):
    def save(name, fused=False):
        family = next(one for one in benchmark.stand_ins.FAMILIES if one.name == name)
        return benchmark.stand_ins.save(family, tmp_path / "source", fused)

    return save


@pytest.mark.parametrize("kind", ["w4a16", "nf4"])
@pytest.mark.parametrize("name", ["Granite 4 H", "Falcon-H1", "Gemma 3n (text)"])
def test_a_hybrid_loads_if_its_plan_says_so(name, kind, stand_in, make, vllm):
    fault = vllm.fault(make(stand_in(name), type=kind))
    assert ("vLLM" in make.report.loads_in) == (not fault), fault


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        *((name, False) for name in ("gpt-oss", "Granite 3 MoE", "Gemma 4 MoE", "Llama 4")),
        *(("Granite 4 H MoE", False), ("Qwen3-VL MoE", False), ("Qwen3.5 MoE", True)),
    ],
)
def test_every_experts_weights_land_where_the_dense_ones_do(
    name, fused, stand_in, make, vllm, tmp_path
):
    source = stand_in(name, fused)
    if name == "Qwen3-VL MoE":
        # Its maker publishes the stacks transposed. Here gate and up make a square.
        with adapters.editing_tensors(source, "model.safetensors") as tensors:
            tensors |= {key: stack.mT for key, stack in tensors.items() if ".experts." in key}
    assert not vllm.fault(source, tmp_path / "dense.pt")
    assert not vllm.fault(make(source, type="w8a16"), tmp_path / "packed.pt")
    assert "vLLM" in make.report.loads_in
    dense, packed = torch.load(tmp_path / "dense.pt"), torch.load(tmp_path / "packed.pt")
    stacks = [path for path in dense if path.endswith(("w13_weight", "w2_weight"))]
    assert stacks
    for path in stacks:
        codes, scales = packed[f"{path}_packed"], packed[f"{path}_scale"]
        for expected, own, scale in zip(dense[path], codes, scales, strict=True):
            levels = unpack_from_int32(own, 8, expected.shape).view(*scale.shape, -1)
            assert tiny.distance((levels * scale[..., None]).flatten(1), expected) < 0.02, path


def test_a_missing_expert_is_noticed(stand_in, make, vllm):
    out = make(stand_in("Qwen3 MoE"), type="w4a16")
    with adapters.editing_tensors(out, "model.safetensors") as tensors:
        del tensors["model.layers.1.mlp.experts.2.up_proj.weight_packed"]
    assert "was not filled" in vllm.fault(out)
