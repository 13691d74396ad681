import re

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import bitkiln
from support import stock, tiny

ATTENTION = "model.layers.0.self_attn"


def quantization(out):
    return stock.config_of(out)["quantization_config"]


@pytest.mark.parametrize("kind", ["w4a16", "w8a16", "fp8", "nvfp4"])
def test_scales_and_packed_bytes_equal_the_librarys(kind, make, tmp_path):
    # In fp32, since the library divides in the weight's dtype, and bf16 would flip its codes.
    source = tiny.save(tmp_path / "source", dtype=torch.float32)
    out = make(source, type=kind)
    (scheme,) = QuantizationConfig.model_validate(quantization(out)).config_groups.values()
    prefix = "model.layers.1.mlp.down_proj."
    weight = stock.tensors_of(source)[prefix + "weight"]
    groups = weight.view(len(weight), -1, scheme.weights.group_size or weight.shape[1])
    state = {"weight": weight}
    if kind == "nvfp4":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], _ = calculate_qparams(
        groups.amin(-1), groups.amax(-1), scheme.weights, state.get("weight_global_scale")
    )
    expected = BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)
    found = {k.removeprefix(prefix): t for k, t in stock.tensors_of(out).items() if prefix in k}
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        if "scale" in name:
            assert torch.allclose(found[name].float(), tensor.float(), rtol=1e-6), name
        else:
            # A group's largest weight lies exactly between two integer levels.
            same = found[name].view(torch.uint8) == tensor.view(torch.uint8)
            assert same.float().mean() > 0.99, name


@pytest.mark.parametrize(
    ("hidden", "inner", "group"), [(128, 256, 128), (192, 256, 64), (64, 96, 32)]
)
def test_the_group_size_divides_every_width(hidden, inner, group, make, tmp_path):
    source = tiny.save(
        tmp_path / "source", hidden_size=hidden, intermediate_size=inner, head_dim=64
    )
    assert bitkiln.plan(source, type="w4a16").groups == [group]
    (scheme,) = quantization(make(source, type="w4a16"))["config_groups"].values()
    assert scheme["weights"]["group_size"] == group
    assert not scheme["weights"].get("actorder")


def test_a_width_that_nothing_divides_stays_dense_with_the_reason(make, tmp_path):
    source = tiny.save(tmp_path / "source", intermediate_size=200)
    out = make(source, type="w4a16")
    reasons = {kept.reason: kept.names for kept in make.report.kept}
    assert reasons["200 wide, which no group size (32, 64, 128) divides"] == (
        "model.layers.*.mlp.down_proj",
    )
    assert tiny.distance(tiny.outputs(stock.load(out)), tiny.outputs(stock.load(source))) < 0.35


def test_nvfp4_does_not_erase_a_layer_far_smaller_than_the_one_it_is_fused_with(make, tmp_path):
    model = tiny.build()
    model.model.layers[0].mlp.up_proj.weight *= 1e-7
    model.save_pretrained(source := tmp_path / "source")
    with pytest.raises(bitkiln.BitkilnError, match=r"up_proj.*would become zeros.*w4a16"):
        make(source, type="nvfp4")
    found = stock.load_fp32(make(source, type="w4a16")).model.layers[0].mlp.up_proj.weight
    assert tiny.distance(found, model.model.layers[0].mlp.up_proj.weight) < 0.15


@pytest.mark.parametrize("method", ["nearest", "calibrated"])
def test_fused_layers_share_the_nvfp4_global_scale(method, tiny_folder, make, few_windows):
    tensors = stock.tensors_of(make(tiny_folder(), type="nvfp4", method=method))
    source = stock.tensors_of(tiny_folder())
    for fused in (
        [f"{ATTENTION}.{n}_proj" for n in "qkv"],
        [f"model.layers.1.mlp.{n}_proj" for n in ("gate", "up")],
    ):
        (shared,) = {tensors[f"{name}.weight_global_scale"].item() for name in fused}
        peak = max(source[f"{name}.weight"].abs().max().item() for name in fused)
        assert shared == pytest.approx(448 * 6 / peak)


def test_fused_layers_are_ignored_together(tiny_folder, make):
    out = make(tiny_folder(), type="fp8", keep=f"{ATTENTION}.v_proj")
    assert set(quantization(out)["ignore"]) == {
        "lm_head",
        *(f"{path}.{n}_proj" for n in "qkv" for path in (ATTENTION, "layers.0.self_attn")),
    }


def test_a_tower_is_ignored_whatever_vllm_calls_its_layers(tiny_folder, make):
    ignored = quantization(make(tiny_folder("llava"), type="w4a16"))["ignore"]

    def by_vllms_rule(name):
        return any(re.match(e[3:], name) if e.startswith("re:") else e == name for e in ignored)

    assert by_vllms_rule("vision_tower.vision_model.encoder.layers.0.self_attn.qkv")
    assert by_vllms_rule("language_model.lm_head")
    assert not by_vllms_rule("language_model.model.layers.0.mlp.down_proj")


def test_routers_are_ignored_under_both_of_their_names(tiny_folder, make):
    ignored = quantization(make(tiny_folder("mixtral"), type="w4a16"))["ignore"]
    assert {"model.layers.1.mlp.gate", "model.layers.1.block_sparse_moe.gate"} < set(ignored)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_really_shrink(name, make, tmp_path):
    source = tiny.save(tmp_path / "source", name, hidden_size=128, head_dim=64)
    sizes = [(f / "model.safetensors").stat().st_size for f in (source, make(source, type="w4a16"))]
    assert sizes[1] < 0.4 * sizes[0]


def test_conv1d_models_are_pointed_to_nf4(tiny_folder, refusal):
    assert "--type nf4" in refusal(tiny_folder("gpt2"), type="w4a16")


def test_a_model_that_transformers_cannot_load_packed_is_refused(tiny_folder, refusal):
    assert "--type fp8" in refusal(tiny_folder("t5"), type="w4a16")


def test_keeping_some_experts_dense_is_refused(tiny_folder, refusal):
    assert "every expert" in refusal(tiny_folder("qwen3_moe"), type="w4a16", keep="experts.0")
