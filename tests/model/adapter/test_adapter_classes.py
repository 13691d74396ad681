"""Adapters that were trained on another class, or on layers that the model names otherwise."""

import shutil

import peft
import pytest
import torch
import transformers as tf

from support import adapters, stock, tiny


def assert_merges(tuned, make, loader, unexpected=()):
    out = make(tuned.base, adapter=tuned.folder, type="none", dtype="fp32")
    assert type(stock.load(out, unexpected)) is type(model := loader.from_pretrained(out))
    assert tiny.distance(tiny.outputs(model), tiny.outputs(tuned.model)) < 1e-4
    return " ".join(make.report.notes)


def test_a_trainers_own_keys_are_ignored_and_named(tiny_folder, make, refusal, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder())
    adapters.edit_config(tuned.folder, trainer_method="qlora", use_gradient_checkpointing=True)
    assert "trainer_method" in assert_merges(tuned, make, tf.AutoModelForCausalLM)
    adapters.edit_config(tuned.folder, peft_version="0.99.0")
    assert "use_gradient_checkpointing" in refusal(tuned.base, adapter=tuned.folder)


@pytest.mark.parametrize("saved_as", [tf.BertForPreTraining, tf.BertForMaskedLM])
def test_an_adapter_of_the_bare_encoder_gives_the_bare_encoder(saved_as, make, tmp_path):
    model = saved_as(tf.BertConfig(**tiny.BERT))
    model.save_pretrained(base := tmp_path / "base")
    model.config.architectures = ["BertForMaskedLM"]
    model.config.save_pretrained(base)
    options = {"target_modules": "all-linear", "task_type": "FEATURE_EXTRACTION"}
    tuned = adapters.save(tmp_path / "a", base, model=adapters.load(base, "BertModel"), **options)
    out = make(base, adapter=tuned.folder, type="none", dtype="fp32")
    found = tf.AutoModel.from_pretrained(out)
    assert tiny.distance(tiny.outputs(found), tiny.outputs(tuned.model)) < 1e-4
    if saved_as is tf.BertForPreTraining:
        pooled = (m(**tiny.inputs(found)).pooler_output for m in (found, tuned.model))
        assert tiny.distance(*pooled) < 1e-4


@pytest.mark.parametrize(
    ("name", "task", "layer", "head"),
    [
        ("tied_llama", "SequenceClassification", "q_proj", "score"),
        ("qwen2", "TokenClassification", "q_proj", "score"),
        ("bert", "SequenceClassification", "query", "classifier"),
        ("bert", "QuestionAnswering", "query", "qa_outputs"),
    ],
)
def test_a_head_without_a_task_type_names_the_class(
    name, task, layer, head, tiny_folder, make, tmp_path
):
    loader = getattr(tf, f"AutoModelFor{task}")
    model = loader.from_pretrained(tiny_folder(name), dtype=torch.float32)
    model.add_adapter(peft.LoraConfig(target_modules=[layer], modules_to_save=[head]))
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    model.eval().save_pretrained(tmp_path / "adapter")
    tuned = adapters.Tuned(tiny_folder(name), tmp_path / "adapter", model)
    assert task in assert_merges(tuned, make, loader)


@pytest.mark.parametrize("alias", ["model.unembed_tokens", "embed_out", "model.output_layer"])
@pytest.mark.parametrize("name", ["llama", "tied_llama"])
def test_another_name_for_the_head(name, alias, tiny_folder, tmp_path):
    options = {"target_modules": ["q_proj", "lm_head"], "embeddings": False}
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(name), **options)
    adapters.rename_keys(tuned.folder, lambda key: key.replace("lm_head", alias))
    adapters.check_merge(tuned)


@pytest.mark.parametrize("in_base", [False, True])
def test_factors_of_layers_that_are_not_built_are_left_out(in_base, tiny_folder, make, tmp_path):
    base = shutil.copytree(tiny_folder("gemma3n"), tmp_path / "base")
    tuned = adapters.save(tmp_path / "adapter", base, target_modules=["q_proj", "k_proj"])
    gone, there = "layers.3.self_attn.k_proj", "layers.1.self_attn.k_proj"
    if in_base:
        gone = "mtp.0.self_attn.k_proj"
        with adapters.editing_tensors(base, "model.safetensors") as tensors:
            tensors[f"model.{gone}.weight"] = torch.ones(64, 64)
    with adapters.editing_tensors(tuned.folder) as tensors:
        assert not any(gone in key for key in tensors)
        tensors |= {k.replace(there, gone): t.clone() for k, t in tensors.items() if there in k}
    unexpected = [f"model.{gone}.weight"] * in_base
    assert gone in assert_merges(tuned, make, tf.AutoModelForCausalLM, unexpected)
