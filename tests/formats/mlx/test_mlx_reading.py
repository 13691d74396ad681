"""Inspecting, comparing and restoring what mlx-lm itself has written."""

import json

import pytest
import torch

import bitkiln
from support import mlx, stock, tiny

MIXED = {
    "v_proj": {"bits": 6, "group_size": 32},
    "o_proj": {"bits": 8, "group_size": 32},
    "q_proj": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
    "k_proj": {"bits": 4, "group_size": 16, "mode": "nvfp4"},
    "down_proj": {"bits": 8, "group_size": 32, "mode": "mxfp8"},
    "gate_proj": {"bits": 3, "group_size": 64},
    "up_proj": False,
}


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(change(config)))


def converted(folder, name, schemes=MIXED):
    """The source, and mlx-lm's quant of it. The settings added are those of published configs."""
    source = mlx.save(folder / name, name)

    def published(config):
        if text := config.get("text_config"):
            text |= {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
            return config | {"text_config": published(text), "vocab_size": tiny.VOCABULARY}
        periods = {"full_attention_interval": 2, "sliding_window_pattern": 2}
        return config | periods | {"rope_theta": config["rope_parameters"].get("rope_theta", 1e6)}

    edit_config(source, published)
    mlx.libraries()[1].convert(
        str(source),
        str(folder / "theirs"),
        quantize=True,
        quant_predicate=lambda path, _: schemes.get(path.rpartition(".")[2], True),
    )
    return source, folder / "theirs"


def dequantized_logits(folder):
    from mlx_lm.utils import dequantize_model

    mx, mlx_lm = mlx.libraries()
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return mlx.model_logits(dequantize_model(model))


@pytest.mark.parametrize("name", ["llama", "mixtral", "granitemoe", "qwen3_5", "gemma3_vision"])
def test_a_restored_model_computes_what_mlx_lm_does(name, tmp_path, make):
    affine = {layer: scheme for layer, scheme in MIXED.items() if "mode" not in (scheme or {})}
    source, theirs = converted(tmp_path, name, MIXED if name == "llama" else affine)
    restored = make(theirs, type="none", dtype="fp32")
    found = mlx.torch_logits(stock.load(restored))
    assert tiny.distance(found, dequantized_logits(theirs)) < 5e-4
    assert "quantization" not in (restored / "config.json").read_text()
    if name not in ("qwen3_5", "gemma3_vision"):
        assert stock.tensors_of(restored).keys() == stock.tensors_of(source).keys()


def test_inspect_gives_each_layers_scheme_and_counts_experts_once(tmp_path):
    source, theirs = converted(tmp_path, "mixtral", {"v_proj": MIXED["v_proj"], "up_proj": False})
    seen = bitkiln.inspect(theirs)
    schemes = {row.name: row.scheme for row in seen.layers}
    assert (schemes["v_proj"], schemes["experts.w3"]) == ("int6, groups of 32", "bf16")
    assert (seen.format, seen.head_bits_per_weight) == ("mlx", 4.5)
    assert seen.parameters == bitkiln.inspect(source).parameters
    assert sum(row.bytes for row in seen.layers) == seen.weight_bytes
    assert seen.weight_bytes == sum(t.nbytes for t in stock.tensors_of(theirs).values())


def test_compare_agrees_with_the_card_on_a_multimodal_models_text_side(tmp_path, make, few_windows):
    source, theirs = converted(tmp_path, "gemma3_vision", {})
    ours = make(source, type="mlx", measure=True, text_only=True)
    mine, other = bitkiln.compare(source, [ours, theirs]).results
    assert mine.kl == pytest.approx(make.report.quality.kl) and 0 < mine.kl < 2 * other.kl
    assert (other.format, other.bits_per_weight) == ("mlx", mine.bits_per_weight)


def test_old_configs_are_read_and_wrong_ones_refused(tmp_path, make, refusal):
    _, theirs = converted(tmp_path, "llama", {"v_proj": {"bits": 6, "group_size": 64}})
    expected = stock.tensors_of(make(theirs, type="none"))

    def declare(**settings):
        edit_config(theirs, lambda c: c | {"quantization": settings, "quantization_config": None})

    declare(group_size=64, bits=4)
    found = stock.tensors_of(make(theirs, type="none"))
    assert all(torch.equal(found[key], expected[key]) for key in expected)
    declare(group_size=32, bits=8)
    assert "do not fit config.json" in refusal(theirs, type="none")
    for wrong in ({"group_size": 64, "bits": 3}, {"group_size": "64", "bits": 4}):
        declare(group_size=64, bits=4, lm_head=wrong)
        assert "lm_head has shapes that do not fit" in refusal(theirs, type="none")


def test_another_family_is_inspected_and_not_restored(tmp_path, refusal):
    _, theirs = converted(tmp_path, "starcoder2", {})
    assert bitkiln.inspect(theirs).bits_per_weight == 4.5
    assert "how mlx-lm rearranged this starcoder2 model" in refusal(theirs, type="none")
