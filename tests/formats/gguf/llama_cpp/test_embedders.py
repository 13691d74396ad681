"""Embedding models and rerankers in llama-server, judged by sentence-transformers."""

import json
import string

import pytest
import sentencepiece
import torch
import transformers as tf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import bitkiln
from support import families, kinds, llama_cpp, servers, tiny

TEXTS = ["Mars looks red, doesn't it?", "a kiln cools slowly over two days", "Café 42"]
_LETTERS = [*string.ascii_letters, *string.digits, *",'?é"]
_BERT = kinds.TEXT | {"max_position_embeddings": 66}
_MODERN = _BERT | {"num_hidden_layers": 4, "local_attention": 8, "classifier_pooling": "mean"}
_DISTIL = {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 2, "initializer_range": 0.15}
_GEMMA = families.MODELS["gemma3"][1] | {"use_bidirectional_attention": True}


def _word_pieces():
    special = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]
    pieces = [*special, *_LETTERS, "kiln", "##ly", *(f"##{own}" for own in _LETTERS)]
    return tf.BertTokenizer({piece: number for number, piece in enumerate(pieces)})


def _unigrams():
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [(own, -3.0) for own in (*_LETTERS, "\u2581", "\u2581kiln", "ly")]
    rules = sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_model_proto()
    table = ModelProto.FromString(rules).normalizer_spec.precompiled_charsmap
    vocabulary = [*((own, 0.0) for own in special), *pieces, ("<mask>", 0.0)]
    return tf.XLMRobertaTokenizer(vocabulary, _spm_precompiled_charsmap=table)


MODELS = {
    "bert": ("Bert", _BERT, _word_pieces, "cls"),
    "distilbert": ("DistilBert", _DISTIL, _word_pieces, "mean"),
    "roberta": ("Roberta", _BERT | {"type_vocab_size": 1}, kinds.tokenizer, "mean"),
    "xlm-roberta": (
        "XLMRoberta",
        _BERT | {"type_vocab_size": 1, "pad_token_id": 1},
        _unigrams,
        "mean",
    ),
    "modernbert": ("ModernBert", _MODERN, kinds.tokenizer, "mean"),
    "qwen3": ("Qwen3", families.BASE, tiny.tokenizer, "lasttoken"),
    "gemma": ("Gemma3Text", _GEMMA, kinds.tokenizer, "mean"),
}


def _save(folder, name, ending="Model", **changes):
    stem, settings, tokenizer, _ = MODELS[name]
    model_class, words = getattr(tf, stem + ending), tokenizer()
    torch.manual_seed(0)
    config = model_class.config_class(**settings | {"vocab_size": len(words)} | changes)
    families.varied(model_class(config), name).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def _embedder(folder, name, *more):
    steps = [modules.Transformer(str(_save(folder / "base", name)))]
    steps += [modules.Pooling(64, MODELS[name][3]), *more, modules.Normalize()]
    model = SentenceTransformer(modules=steps, device="cpu")
    model.save(str(folder / name), create_model_card=False)
    return model


def _ranked(out, query, documents):
    with servers.llama_server(llama_cpp.file_in(out), "--reranking") as server:
        results = server.ask("v1/rerank", query=query, documents=documents)["results"]
    return torch.tensor(
        [own["relevance_score"] for own in sorted(results, key=lambda r: r["index"])]
    )


@pytest.mark.parametrize("name", MODELS)
def test_llama_server_embeds_as_sentence_transformers_does(name, tmp_path, make, few_windows):
    plain = {"bias": False, "activation_function": torch.nn.Identity()}
    dense = [modules.Dense(64, 96, **plain), modules.Dense(96, 64, **plain)] * (name == "gemma")
    expected = _embedder(tmp_path, name, *dense).encode(TEXTS, convert_to_tensor=True)
    out = make(tmp_path / name, type="gguf_f16", measure=True)
    assert make.report.quality.kind == "embedding"
    assert "--embeddings" in make.report.snippet
    with servers.llama_server(llama_cpp.file_in(out), "--embeddings") as server:
        found = [own["embedding"] for own in server.ask("v1/embeddings", input=TEXTS)["data"]]
    assert tiny.distance(torch.tensor(found), expected) < 5e-3
    restored = SentenceTransformer(str(make(out, type="none", dtype="fp32")), device="cpu")
    again = restored.encode(TEXTS, convert_to_tensor=True, normalize_embeddings=True)
    assert tiny.distance(again, expected) < 1e-3
    assert bitkiln.compare(tmp_path / name, [out]).results[0].quality.loss[1] < 1e-5


@pytest.mark.parametrize("name", ["xlm-roberta", "modernbert"])
def test_llama_server_ranks_as_sentence_transformers_does(name, tmp_path, make):
    folder = _save(tmp_path / name, name, "ForSequenceClassification", num_labels=1)
    model = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity())
    expected = model.predict([(TEXTS[2], own) for own in TEXTS], convert_to_tensor=True)
    assert tiny.distance(_ranked(make(folder, type="gguf_f16"), TEXTS[2], TEXTS), expected) < 0.01


def test_the_figures_of_a_bert_reranker_include_its_lost_segments(tmp_path, make, few_windows):
    folder = _save(tmp_path / "bert", "bert", "ForSequenceClassification", num_labels=1)
    out = make(folder, type="gguf_f16", measure=True)
    assert make.report.quality.loss[1] > 0.01
    assert "one segment" in " ".join(make.report.notes)
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    segments = model.bert.embeddings.token_type_embeddings.weight
    segments.copy_(segments.mean(0))
    pairs = (_word_pieces()(TEXTS[2], own, return_tensors="pt").input_ids for own in TEXTS)
    expected = torch.cat([model(ids).logits[0] for ids in pairs])
    assert tiny.distance(_ranked(out, TEXTS[2], TEXTS), expected) < 0.01


def test_a_qwen_reranker_scores_by_its_answer(tmp_path, make):
    words = tiny.tokenizer()
    words.add_tokens(["yes", "no"])
    model = families.save(folder := tmp_path / "Qwen3-Reranker", "qwen3", words)
    out = make(folder, type="gguf_f16")
    prompt = llama_cpp.metadata(out)["tokenizer.chat_template.rerank"]
    asked = (words(prompt.format(query="red?", document=own), return_tensors="pt") for own in TEXTS)
    logits = torch.stack([model(own.input_ids).logits[0, -1] for own in asked])
    expected = logits[:, words.convert_tokens_to_ids(["yes", "no"])].softmax(1)[:, 0]
    assert tiny.distance(_ranked(out, "red?", TEXTS), expected) < 0.01


def test_what_llama_cpp_would_drop_is_refused(tmp_path, refusal):
    _embedder(tmp_path, "bert", modules.Dense(64, 8))
    assert "Dense module" in refusal(tmp_path / "bert", type="q8_0")
    _embedder(tmp_path, "roberta")
    path = tmp_path / "roberta/1_Pooling/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pooling_mode": "max"}))
    assert "pools by max" in refusal(tmp_path / "roberta", type="q8_0")


def test_ollama_embeds_by_the_printed_line(tmp_path, make):
    expected = _embedder(tmp_path, "bert").encode(TEXTS[:1], convert_to_tensor=True)
    make(tmp_path / "bert", runtime="ollama", type="gguf_f16")
    with servers.Ollama(tmp_path).started() as ollama:
        name = ollama.create(make.report.run_line)
        found = ollama.ask("api/embed", model=name, input=TEXTS[0])["embeddings"]
    assert tiny.distance(torch.tensor(found), expected) < 5e-3


def test_plans_lead_to_the_runtime_that_suits(tmp_path, refusal):
    folder = _save(tmp_path / "bert", "bert", "ForSequenceClassification", num_labels=1)
    assert "--for llama.cpp" in refusal(folder, runtime="ollama")
    assert "For a CPU, " in " ".join(bitkiln.plan(folder, type="nf4").notes)
