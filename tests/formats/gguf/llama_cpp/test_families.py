"""Every family's file, judged by llama.cpp and read back."""

import pytest
import torch
import transformers as tf

import bitkiln
from support import adapters, families, llama_cpp, tiny

# Between them: reordered rows and columns, Conv1D, a head stored twice, and each kind of experts.
AWKWARD = ["llama3", "gpt2", "stablelm", "qwen3_5_moe", "granitemoe", "gpt_oss", "gemma4"]
WRAPPED = [
    *[("qwen3_5_moe", None), ("llama", "Idefics3"), ("llama3", "SmolVLM"), ("lfm2", "Lfm2Vl")],
    *[("mistral", "Mistral3"), ("qwen2", "LlavaOnevision"), ("qwen3", "InternVL")],
]


def restored(make, folder):
    out = make(folder, type="none", dtype="fp32")
    model, report = tf.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", families.MODELS)
def test_fp16_gives_the_originals_logits_in_llama_cpp_and_when_restored(name, tmp_path, make):
    # The folder has the family's name, since llama.cpp treats a model called phi3 specially.
    model = families.save(tmp_path / name, name)
    out = make(tmp_path / name, type="gguf_f16")
    assert llama_cpp.distance(out, model) < 4e-3
    assert tiny.distance(tiny.outputs(restored(make, out)), tiny.outputs(model)) < 1e-4


@pytest.mark.parametrize("name", AWKWARD)
def test_packed_rows_land_in_their_places(name, tmp_path, make, few_windows):
    model = families.save(folder := tmp_path / name, name)
    out = make(folder, type="q8_0", measure=True)
    assert 0 < make.report.quality.kl < 1e-3
    assert llama_cpp.distance(out, model) < 0.05
    planned = bitkiln.plan(folder, type="q8_0").output_bytes
    assert planned == make.report.output_bytes == bitkiln.inspect(out).weight_bytes


@pytest.mark.parametrize(
    "name",
    [n if n == "qwen3_5_moe" else pytest.param(n, marks=pytest.mark.slow) for n in families.MODELS],
)
def test_calibrating_lowers_the_kl_of_the_written_file(name, tmp_path, make, few_windows):
    families.save(folder := tmp_path / name, name)
    plain = make(folder, type="q4_0")
    calibrated = make(folder, type="q4_0", method="calibrated")
    assert make.report.calibration.fallback_layers == ()
    first, second = bitkiln.compare(folder, [plain, calibrated]).results
    assert second.kl < 0.9 * first.kl


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_experts_that_were_saved_fused_give_the_same_tensors(name, tmp_path, make):
    model = families.save(tmp_path / "apart", name)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    tiny.tokenizer().save_pretrained(tmp_path / "fused")
    apart, fused = (llama_cpp.tensors(make(tmp_path / f, type="q5_1")) for f in ("apart", "fused"))
    assert apart == fused


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [("qwen3_5", None), ("gemma4", None)]
    + [pytest.param(*pair, marks=pytest.mark.slow) for pair in WRAPPED],
)
def test_a_multimodal_model_gives_its_text_side(name, wrapper, tmp_path, make, few_windows):
    model = families.multimodal(name, wrapper)
    model.save_pretrained(folder := tmp_path / name)
    tiny.tokenizer().save_pretrained(folder)
    out = make(folder, type="gguf_bf16", measure=True, text_only=True)
    assert "text side only" in " ".join(make.report.notes)
    assert make.report.quality.kl < 1e-6
    assert llama_cpp.distance(out, model) < 0.02


def test_gpt_oss_keeps_its_published_experts_bit_for_bit(tmp_path, make):
    model = families.save_in_mxfp4(folder := tmp_path / "gpt-oss")
    out = make(folder, type="q8_0")
    assert not make.report.warnings
    stacks = {k for name, (k, _) in llama_cpp.tensors(out).items() if name.endswith("_exps.weight")}
    assert stacks == {"MXFP4"}
    assert llama_cpp.distance(out, model) < 0.05
    expected = model.model.layers[1].mlp.experts
    for source in (out, folder):
        found = restored(make, source).model.layers[1].mlp.experts
        assert torch.equal(found.gate_up_proj, expected.gate_up_proj)
        assert torch.equal(found.down_proj, expected.down_proj)


def test_only_experts_that_an_adapter_changes_are_rounded_again(tmp_path, make, refusal):
    model = families.save_in_mxfp4(base := tmp_path / "gpt-oss")
    changed = {"target_modules": ["q_proj"], "target_parameters": ["0.mlp.experts.down_proj"]}
    tuned = adapters.save(tmp_path / "lora", base, model=model, **changed)
    assert "--requantize" in refusal(base, adapter=tuned.folder, type="q8_0")
    out = make(base, adapter=tuned.folder, type="q8_0", requantize=True)
    kinds = [llama_cpp.tensors(out)[f"blk.{n}.ffn_down_exps.weight"][0] for n in (0, 1)]
    assert kinds == ["Q8_0", "MXFP4"]
    assert llama_cpp.distance(out, tuned.model) < 0.05


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act is gelu"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen2_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", families.rope(**families.LLAMA3, **families.TRAINED), "positions by llama3"),
        ("qwen2", families.rope(rope_type="yarn", factor=4.0, beta_fast=8), "beta_fast"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 2}, "evenly"),
        ("gemma4", {"num_kv_shared_layers": 1}, "share the keys"),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_refused(name, changes, cause, tmp_path, refusal):
    families.save(tmp_path / name, name, **changes)
    message = refusal(tmp_path / name, type="gguf")
    assert cause in message
    assert "use --type nf4" in message
    assert "q4_k_m" not in message


@pytest.mark.parametrize("name", ["opt", "t5", "llama_classifier"])
def test_other_models_are_refused_in_the_plan(name, tiny_folder):
    with pytest.raises(bitkiln.BitkilnError, match=r"writes no GGUF for .* w4a16|GGUF for .*nf4"):
        bitkiln.plan(tiny_folder(name), type="q4_k_m")


def test_the_plan_names_a_window_that_llama_cpp_does_not_apply(tiny_folder):
    assert "past 8 tokens" in " ".join(bitkiln.plan(tiny_folder("mistral"), type="gguf").notes)
    assert "window" not in " ".join(bitkiln.plan(tiny_folder("gemma3"), type="gguf").notes)
