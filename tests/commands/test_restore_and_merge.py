"""Sources that are views of other files: quantized checkpoints and adapters."""

import pytest
import torch
import transformers as tf

import bitkiln
from formats.reading import samples
from support import adapters, stock, tiny


@pytest.mark.parametrize("name", samples.CHECKPOINTS)
def test_a_restored_checkpoint_holds_what_its_own_library_decodes(name, make, tmp_path):
    dtype = "fp32" if "gguf" in name else "auto"
    out = make(samples.copy(name, tmp_path), type="none", dtype=dtype)
    assert "quantization_config" not in stock.config_of(out)
    restored = stock.load(out).state_dict()
    expected = samples.expected(name)["weights"]
    assert {key: samples.digest(restored[key]) for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "kind"), [("gpt2", "nf4"), ("llava", "int8"), ("mixtral", "w4a16")]
)
def test_our_outputs_restore_to_what_the_stock_loader_unpacks(name, kind, tiny_folder, make):
    quantized = make(tiny_folder(name), type=kind)
    restored = stock.load_fp32(make(quantized, type="none"))
    assert tiny.distance(tiny.outputs(restored), tiny.outputs(tiny.build(name).float())) < 0.35
    if name != "gpt2":
        assert (
            tiny.distance(tiny.outputs(restored), tiny.outputs(stock.load_fp32(quantized))) < 0.01
        )


def test_requantizing_has_to_be_asked_for_and_warns(tiny_folder, make, refusal):
    first = make(tiny_folder())
    assert "--requantize" in refusal(first, type="int8")
    second = make(first, type="w8a16", requantize=True)
    assert "compounded" in make.report.warnings[0]
    assert tiny.distance(*(tiny.outputs(stock.load_fp32(out)) for out in (second, first))) < 0.03


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
        ("tied_llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("t5", {"target_modules": ["q", "lm_head"]}),
    ],
)
def test_a_merged_output_behaves_like_pefts_model(
    name, options, tiny_folder, make, tmp_path, few_windows
):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(name), **options)
    expected = tiny.outputs(tuned.model)
    merged = stock.load(make(tiny_folder(name), adapter=tuned.folder, type="none", dtype="fp32"))
    assert tiny.distance(tiny.outputs(merged), expected) < 1e-4
    quantized = make(tiny_folder(name), adapter=tuned.folder, type="int8", measure=True)
    assert tiny.distance(tiny.outputs(stock.load(quantized)), expected) < 0.08
    assert make.report.quality.kl < 0.005


def test_an_adapter_as_the_source_brings_its_base_and_its_tokenizer(tiny_folder, make, tmp_path):
    tuned = adapters.save(
        tmp_path / "adapter", tiny_folder(), vocabulary=291, target_modules=["q_proj"]
    )
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(tuned.folder)
    plan = bitkiln.plan(tuned.folder)
    assert (plan.source.name, plan.adapter.name) == ("llama", "adapter")
    out = make(tuned.folder, type="none", dtype="fp32")
    assert stock.load(out).lm_head.weight.shape[0] == 291
    assert "<think>" in tf.AutoTokenizer.from_pretrained(out).get_vocab()
    assert torch.allclose(tiny.outputs(stock.load(out)), tiny.outputs(tuned.model), atol=1e-4)
    assert not (out / "adapter_config.json").exists()
