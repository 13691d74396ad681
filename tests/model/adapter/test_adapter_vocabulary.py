"""Embeddings and heads: ties, new tokens and classifiers."""

import json
import shutil

import pytest
import torch

from bitkiln.records.errors import BitkilnError
from support import adapters, tiny

BOTH = ["embed_tokens", "lm_head"]
TOKENS = list(range(200, 4, -3))
ENSURED = {"ensure_weight_tying": True}
PARTING = {
    "trained head": {"modules_to_save": ["lm_head"]},
    "trained embedding": {"modules_to_save": ["embed_tokens"]},
    "both trained": {"modules_to_save": BOTH},
    "adapted head": {"target_modules": ["lm_head"]},
    "adapted embedding": {"target_modules": ["embed_tokens"]},
    "both adapted": {"target_modules": BOTH},
    "adapted embedding, trained head": {"target_modules": BOTH[:1], "modules_to_save": BOTH[1:]},
    "dora with tied factors": {"target_modules": BOTH, "use_dora": True, **ENSURED},
    "tied factors, two scales": {
        "target_modules": BOTH,
        "alpha_pattern": {"lm_head": 2},
        **ENSURED,
    },
    "tokens of the head": {"trainable_token_indices": {"lm_head": TOKENS}},
    "other tokens for each": {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [7]}},
}
STAYING = {
    "neither touched": {},
    "one trained copy": {"modules_to_save": BOTH, **ENSURED},
    "tied factors": {"target_modules": BOTH, **ENSURED},
    "tokens": {"trainable_token_indices": TOKENS},
    "tokens of the embedding": {"trainable_token_indices": {"embed_tokens": TOKENS}},
    "same tokens for each": {"trainable_token_indices": dict.fromkeys(BOTH, TOKENS)},
}


@pytest.mark.parametrize(
    "saved", [{"embeddings": False}, {"vocabulary": 300}], ids=["same", "grown"]
)
@pytest.mark.parametrize("case", PARTING | STAYING)
def test_tie_ends_only_where_head_and_embedding_part(case, saved, tiny_folder, tmp_path):
    options = (PARTING | STAYING)[case] | saved
    tuned = adapters.save(tmp_path / "adapter", tiny_folder("tied_llama"), **options)
    model = adapters.check_merge(tuned)
    _, tensors = adapters.merge(tuned.base, tuned.folder)
    assert model.config.tie_word_embeddings == (case in STAYING)
    assert ("lm_head.weight" in tensors.infos) == (case in PARTING)
    assert {info.dtype for info in tensors.infos.values()} == {"BF16"}


def test_factors_that_drifted_apart_despite_ensured_tying_end_the_tie(tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "a", tiny_folder("tied_llama"), **STAYING["tied factors"])
    factor = tuned.model.get_base_model().lm_head.lora_A["default"].weight
    factor.data = factor.data * 2
    tuned.model.save_pretrained(tuned.folder, save_embedding_layers=False)
    assert not adapters.check_merge(tuned).config.tie_word_embeddings


def test_tied_copies_that_differ_late_are_refused_on_reading(tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder("tied_llama"), vocabulary=300)
    with adapters.editing_tensors(tuned.folder) as tensors:
        tensors["base_model.model.lm_head.weight"][-1] += 1
    _, merged = adapters.merge(tuned.base, tuned.folder)
    with pytest.raises(BitkilnError, match="differ, though they are tied"):
        merged.read("model.embed_tokens.weight")


@pytest.mark.parametrize("case", ["adapted head", "adapted embedding", "tokens", "tied factors"])
def test_tied_base_that_stores_its_head_too(case, tiny_folder, tmp_path):
    base = shutil.copytree(tiny_folder("tied_llama"), tmp_path / "base")
    with adapters.editing_tensors(base, "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    options = (PARTING | STAYING)[case]
    adapters.check_merge(adapters.save(tmp_path / "adapter", base, vocabulary=300, **options))


def test_head_with_its_own_values_keeps_them_under_a_tied_config(tiny_folder, tmp_path):
    base = shutil.copytree(tiny_folder("tied_llama"), tmp_path / "base")
    with adapters.editing_tensors(base, "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    adapters.check_merge(adapters.save(tmp_path / "adapter", base, target_modules=BOTH[:1]))


@pytest.mark.parametrize(
    ("name", "layer"),
    [("t5", "q"), ("bart", "q_proj"), ("gpt2", "c_attn"), ("gemma3_vision", "q_proj")],
)
@pytest.mark.parametrize("vocabulary", [None, 300])
def test_trained_head_on_other_tied_models(name, layer, vocabulary, tiny_folder, tmp_path):
    options = {"target_modules": [layer], "modules_to_save": ["lm_head"], "embeddings": True}
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(name), vocabulary=vocabulary, **options)
    adapters.check_merge(tuned)


@pytest.mark.parametrize("size", [270, 300])
@pytest.mark.parametrize("name", ["llama", "phi", "llava", "gemma3_vision", "bart"])
def test_resized_vocabulary_reaches_the_config(name, size, tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder(name), vocabulary=size, embeddings=True)
    assert adapters.check_merge(tuned).config.get_text_config().vocab_size == size


def test_head_that_is_not_saved_may_shrink_but_not_grow(tiny_folder, tmp_path):
    options = {"base": tiny_folder(), "target_modules": ["embed_tokens"]}
    adapters.check_merge(adapters.save(tmp_path / "small", vocabulary=270, **options))
    grown = adapters.save(tmp_path / "large", vocabulary=300, **options)
    with pytest.raises(
        BitkilnError, match=r"grows lm_head\.weight from \[288, 64\] to \[300, 64\]"
    ):
        adapters.merge(grown.base, grown.folder)


@pytest.mark.parametrize(
    ("name", "class_name", "task", "layer", "labels"),
    [
        ("llama", "LlamaForSequenceClassification", "SEQ_CLS", "q_proj", 5),
        ("tied_llama", "LlamaForSequenceClassification", "SEQ_CLS", "q_proj", 1),
        ("qwen2", "Qwen2ForTokenClassification", "TOKEN_CLS", "q_proj", 7),
        ("bert", "BertForSequenceClassification", "SEQ_CLS", "query", 2),
        ("bert", "BertForTokenClassification", "TOKEN_CLS", "query", 4),
        ("bert", "BertForQuestionAnswering", "QUESTION_ANS", "query", 2),
        ("bert", "BertForSequenceClassification", None, "query", 4),
        ("bert_classifier", "BertForSequenceClassification", "SEQ_CLS", "query", 6),
    ],
)
def test_classifier_gets_its_class_and_labels(
    name, class_name, task, layer, labels, tiny_folder, tmp_path
):
    base = tiny_folder(name)
    model = adapters.load(base, class_name, num_labels=labels, ignore_mismatched_sizes=True)
    options = {"task_type": task, "modules_to_save": None if task else ["classifier"]}
    tuned = adapters.save(tmp_path / "a", base, model=model, target_modules=[layer], **options)
    merged = adapters.check_merge(tuned)
    assert (type(merged).__name__, merged.config.num_labels) == (class_name, labels)
    torch.testing.assert_close(merged.state_dict(), tuned.merged().state_dict())


def test_classifier_keeps_its_label_names(tmp_path):
    base = tiny.save(tmp_path / "base", "llama_classifier", id2label=dict(enumerate("abc")))
    tuned = adapters.save(tmp_path / "adapter", base, task_type="SEQ_CLS")
    assert adapters.merge(base, tuned.folder)[0] == json.loads((base / "config.json").read_text())


def test_classifier_without_a_saved_head_is_refused(tiny_folder, tmp_path):
    tuned = adapters.save(tmp_path / "adapter", tiny_folder())
    adapters.edit_config(tuned.folder, task_type="SEQ_CLS")
    with pytest.raises(BitkilnError, match=r"neither it nor the base holds score\.weight"):
        adapters.merge(tuned.base, tuned.folder)
