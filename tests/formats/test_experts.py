"""Mixtures of experts in every layout that is published, and hybrids."""

from pathlib import Path

import pytest
import torch
import transformers as tf

import bitkiln
from bitkiln.formats.vllm import checked
from support import adapters, families, stock, tiny

# transformers takes their experts only as one dense tensor.
ONLY_IN_VLLM = ["granitemoe", "gpt_oss", "gemma4_moe"]


def same_tensors(one, other):
    found, expected = stock.tensors_of(one), stock.tensors_of(other)
    return found.keys() == expected.keys() and all(
        torch.equal(tensor.flatten().view(torch.uint8), expected[key].flatten().view(torch.uint8))
        for key, tensor in found.items()
    )


@pytest.fixture
def saved(tmp_path):
    def save(name):
        families.save(tmp_path / name, name)
        return tmp_path / name

    return save


@pytest.fixture
def fused(tiny_folder, tmp_path):
    folder = tmp_path / "fused"
    stock.load(tiny_folder("qwen3_moe")).save_pretrained(folder, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in stock.tensors_of(folder)
    return folder


@pytest.mark.parametrize("kind", ["w4a16", "nvfp4"])
def test_fused_experts_give_the_bytes_of_separate_ones(kind, fused, tiny_folder, make):
    assert same_tensors(make(fused, type=kind), make(tiny_folder("qwen3_moe"), type=kind))


def test_a_type_is_chosen_for_fused_experts_as_for_separate_ones(fused):
    for goal in ({"type": "auto"}, {"runtime": "vllm"}):
        assert bitkiln.plan(fused, method="nearest", **goal).recipe.type == "w4a16"


@pytest.mark.parametrize("name", ONLY_IN_VLLM)
def test_an_output_for_vllm_alone_says_so_and_can_be_restored(name, saved, make):
    source = saved(name)
    out = make(source, type="w8a16", dtype="bf16")
    assert make.report.loads_in == "vLLM"
    assert "from vllm import LLM" in make.report.snippet
    assert all(t.ndim < 3 for t in stock.tensors_of(out).values())
    with pytest.raises(ValueError, match=r"only as one dense tensor\. Use vLLM"):
        tf.AutoModelForCausalLM.from_pretrained(out)
    restored, original = stock.tensors_of(dense := make(out, type="none")), stock.tensors_of(source)
    stock.load(dense)
    assert restored.keys() == original.keys()
    assert 0 < max(tiny.distance(restored[key], original[key]) for key in original) < 0.02


@pytest.mark.parametrize("kind", ["w4a16", "fp8", "nvfp4"])
@pytest.mark.parametrize("name", ["granitemoe", "qwen3_moe"])
def test_transformers_loads_the_written_experts_or_fails(name, kind, saved, make):
    out = make(saved(name), type=kind, dtype="bf16")
    if "transformers" not in make.report.loads_in:
        with pytest.raises(ValueError, match="Use vLLM"):
            stock.load(out)
    else:
        # By weights, since older transformers also rounds the activations of an unpacked fp8 model.
        found, expected = (stock.load_fp32(f).state_dict() for f in (out, make(out, type="none")))
        assert max(tiny.distance(found[key].float(), expected[key]) for key in expected) < 0.01


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("gpt_oss", "w4a16"), ("gemma4_moe", "nvfp4"), ("qwen3_5_moe", "fp8")),
        *(
            pytest.param(n, "w4a16", marks=pytest.mark.slow)
            for n in ("granitemoe", "lfm2", "gemma4")
        ),
    ],
)
def test_calibrating_beats_nearest(name, kind, saved, make, few_windows):
    source, found = saved(name), []
    for method in ("nearest", "calibrated"):
        make(source, type=kind, method=method, measure=True)
        found.append(make.report.quality.kl)
    assert 0 < found[1] < 0.8 * found[0]
    assert not make.report.calibration.fallback_layers


def test_llama_4_calibrates_though_its_router_returns_a_pair(make, few_windows, tmp_path):
    torch.manual_seed(0)
    sizes = {"num_local_experts": 2, "intermediate_size_mlp": 64, "num_hidden_layers": 1}
    model = tf.Llama4ForCausalLM(tf.Llama4TextConfig(**tiny.DECODER | sizes))
    model.save_pretrained(source := tmp_path / "source")
    tiny.tokenizer().save_pretrained(source)
    # Enough text that the few tokens which change their expert do not decide.
    text = (Path(bitkiln.__file__).parent / "inputs/texts/measure/prose.txt").read_text("utf-8")
    ids = tiny.tokenizer()(text, return_tensors="pt").input_ids[:, :2048].view(-1, 128)
    plain, ours = (
        tiny.distance(stock.load_fp32(out)(ids).logits, model(ids).logits)
        for out in (make(source, type="w4a16", method=m) for m in ("nearest", "calibrated"))
    )
    assert 0 < ours < plain


def test_what_sets_a_recurrences_decay_stays_dense(saved):
    kept = {row.reason: row.names for row in bitkiln.plan(saved("qwen3_5"), type="fp8").kept}
    names = kept["it sets a recurrence's decay, where errors add up"]
    assert {name.rpartition(".")[2] for name in names} == {"in_proj_a", "in_proj_b"}


def test_gpt_oss_as_published_needs_consent_and_no_original_is_advised(tmp_path, make, refusal):
    model = families.save_in_mxfp4(source := tmp_path / "gpt-oss")
    assert "lists no dense original" in refusal(source, type="w8a16")
    loaded, _ = bitkiln.load(make(source, type="w8a16", requantize=True), dtype="fp32")
    for path, weight in model.named_parameters():
        assert tiny.distance(loaded.get_parameter(path), weight) < 0.02, path


def test_fp8_block_is_what_transformers_decodes(make, tmp_path):
    sizes = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 256}
    source = tiny.save(tmp_path / "source", "qwen3_moe", **sizes)
    with adapters.editing_tensors(source, "model.safetensors") as tensors:
        for matrix in (tensor for tensor in tensors.values() if tensor.ndim == 2):
            # Blocks of one size would hide a scale that went to the wrong block.
            matrix[:128, :128] *= 8
    out = make(source, type="fp8_block", runtime="vllm")
    scales = stock.tensors_of(out)["model.layers.0.mlp.experts.3.up_proj.weight_scale_inv"]
    assert scales.shape == (2, 1)
    loaded, restored = stock.load(out), stock.load(make(out, type="none"))
    for path, weight in stock.load(source).named_parameters():
        assert tiny.distance(loaded.get_parameter(path), weight) < 0.035, path
        assert tiny.distance(loaded.get_parameter(path), restored.get_parameter(path)) < 0.005


def test_vllm_is_named_only_on_record(tiny_folder, refusal, monkeypatch):
    assert "vLLM" in bitkiln.plan(tiny_folder(), type="w4a16").loads_in
    for verdict, words in ((None, "has not been checked"), (False, "fails to load")):
        monkeypatch.setattr(checked, "verdict", lambda *_, verdict=verdict: verdict)
        plan = bitkiln.plan(tiny_folder(), type="w4a16")
        assert "vLLM" not in plan.loads_in
        assert words in " ".join(plan.notes)
        assert "--type w4a16 or fp8" in refusal(tiny_folder("qwen3_moe"), type="nvfp4")


def test_a_runtime_that_would_not_load_the_output_is_refused(saved, tiny_folder, refusal):
    assert "Use --for vllm." in refusal(saved("granitemoe"), type="w4a16", runtime="transformers")
    assert "fails on this family" in refusal(tiny_folder("gpt2"), type="nf4", runtime="vllm")


def test_vllm_is_not_named_for_a_config_without_what_it_reads(tmp_path):
    source = tiny.save(tmp_path / "source", "deepseek_v3")
    plan = bitkiln.plan(source, type="w4a16")
    assert "vLLM" not in plan.loads_in
    assert "needs topk_method in config.json" in " ".join(plan.notes)
    source = tiny.save(tmp_path / "published", "deepseek_v3", topk_method="noaux_tc")
    assert "vLLM" in bitkiln.plan(source, type="w4a16").loads_in


def test_an_incomplete_set_of_experts_is_refused(saved, make, refusal):
    out = make(saved("granitemoe"), type="fp8")
    with adapters.editing_tensors(out, "model.safetensors") as tensors:
        for key in [key for key in tensors if "layers.1." in key and "experts.2." in key]:
            del tensors[key]
    assert "do not add up" in refusal(out, type="none")
