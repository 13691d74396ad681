"""llama.cpp must read text as the source's tokenizer does, or the plan must refuse."""

import io
import json
import random
import re

import pytest
import sentencepiece
import transformers as tf
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.tokenization_utils_base import generate_merges

import bitkiln
from bitkiln.formats.gguf.llama_cpp.tokenizers.splitting import LOOK_UP_WORDS, RULES, WRITTEN
from support import families, llama_cpp, tiny

PIECES = [
    *("Hello", " world", " the", "I'm", " don't", "WE'LL", "camelCaseName", " naïve", "Grüße"),
    *("1", "42", " 12345", "3.14159", "1,000,000", "٣٤", " ", "  ", "     ", "\t", "\n", "\n\n"),
    *(
        "\r\n",
        " \n ",
        "def f(x):\n    return x**2",
        "a/b//c",
        "!!!",
        "...",
        "(",
        "\u2014",
        "\u201c",
    ),
    *("🙂", " 👩\u200d🚀", "你好，世界。", "こんにちは", " 안녕", " Привет", " नमस्ते"),  # noqa: RUF001
]
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
PUBLISHED = {
    "openai-community/gpt2": "gpt-2",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "gpt-2",
    "EleutherAI/pythia-160m": "gpt-2",
    "HuggingFaceTB/SmolLM3-3B": "llama-bpe",
}


def awkward(seed, specials=()):
    return "".join(random.Random(seed).choices([*PIECES, *specials], k=1500))


def wrapped(backend, **options):
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **options)


def trained(pre_tokenizer, **options):
    backend = Tokenizer(models.BPE(**options))
    backend.pre_tokenizer = pre_tokenizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([awkward(1)], trainer)
    return backend


def splitting(*patterns):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])


@pytest.fixture(scope="module")
def sentencepiece_model():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(awkward(1).splitlines()),
        model_writer=(written := io.BytesIO()),
        **{"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2},
        **{"normalization_rule_name": "identity", "character_coverage": 0.99, "num_threads": 1},
    )
    return written.getvalue()


@pytest.fixture(scope="module")
def pieces(sentencepiece_model):
    """Its vocabulary and merges, as transformers derives them."""
    model = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model)
    vocab = {model.id_to_piece(n): n for n in range(600)}
    return vocab, generate_merges(vocab, {text: model.get_score(n) for text, n in vocab.items()})


@pytest.fixture
def source(tmp_path):
    def saved(tokenizer, name="llama3", padding=5, **changes):
        size = len(tokenizer) + padding
        sizes = NARROW if name == "llama3" else {"vocab_size_per_layer_input": size}
        changes = {"eos_token_id": None, "vocab_size": size} | sizes | changes
        families.save(tmp_path / "model", name, tokenizer, **changes)
        return tmp_path / "model"

    return saved


def assert_same_tokens(out, tokenizer, specials=(), without="\0"):
    text = re.sub(without, "", awkward(2, specials))
    assert llama_cpp.tokenize(llama_cpp.file_in(out), text) == tokenizer(text).input_ids


@pytest.mark.parametrize(
    "repo", [r if "SmolLM2" in r else pytest.param(r, marks=pytest.mark.slow) for r in PUBLISHED]
)
def test_published_tokenizers_give_their_own_ids(repo, source, make):
    # From the file itself: transformers' class for SmolLM2 drops its rule for digits.
    backend = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    specials = [token.content for token in backend.get_added_tokens_decoder().values()][:12]
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=specials[0])
    out = make(source(tokenizer), type="gguf_f16")
    assert_same_tokens(out, tokenizer, specials)
    assert PUBLISHED[repo].encode() in llama_cpp.file_in(out).read_bytes()[:4000]


@pytest.mark.parametrize("rule", WRITTEN)
def test_each_rule_splits_as_its_patterns_do_and_is_restored(rule, source, make):
    backend = trained(splitting(*RULES[rule]), ignore_merges=rule in LOOK_UP_WORDS)
    tokenizer = wrapped(backend, bos_token="<s>", add_bos_token=rule == "qwen2")
    tokenizer.add_tokens(["<think>", "new word"])
    out = make(source(tokenizer), type="gguf_f16")
    assert llama_cpp.metadata(out)["tokenizer.ggml.pre"] == rule
    noted = {
        "combining marks": PIECES[-1],
        "before a number": r"\s+(?=\d)",
        "ASCII": "[\u0663\u0664]",
    }
    marks = next((own for note, own in noted.items() if note in str(make.report.notes)), "\0")
    assert_same_tokens(out, tokenizer, ["<s>", "</s>", "<think>", "new word"], without=marks)
    restored, text = (
        tf.AutoTokenizer.from_pretrained(make(out, type="none")),
        awkward(3, ["<think>"]),
    )
    assert restored(text).input_ids == tokenizer(text).input_ids


@pytest.mark.parametrize("kind", ["llama", "phi3", "gemma", "gemma4"])
def test_sentencepiece_vocabularies_give_their_own_ids(kind, pieces, source, make):
    backend = Tokenizer(models.BPE(*pieces, byte_fallback=True, unk_token="<unk>"))
    prefix = [normalizers.Prepend("▁")] * (kind in ("llama", "phi3"))
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer = wrapped(backend, bos_token="<s>", unk_token="<unk>", add_bos_token=True)
    strips = kind == "phi3"
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False, rstrip=strips)])
    tokenizer.add_tokens(["<|endoftext|>"], special_tokens=True)
    out = make(source(tokenizer, kind if kind[-1].isdigit() else "llama3"), type="gguf_f16")
    assert_same_tokens(out, tokenizer, ["<s>", "<|endoftext|>", "<tool>"])


def test_a_bare_tokenizer_model_works_and_the_plan_names_the_added_space(
    pieces, sentencepiece_model, source, make
):
    folder = source(tf.LlamaTokenizer(*pieces, add_bos_token=True))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model)
    out, tokenizer = make(folder, type="gguf_f16"), tf.AutoTokenizer.from_pretrained(folder)
    assert "space before every run of text" in " ".join(make.report.notes)
    text = "Hello" + awkward(2)
    assert llama_cpp.tokenize(llama_cpp.file_in(out), text) == tokenizer(text).input_ids


def _lowercasing():
    backend = trained(pre_tokenizers.ByteLevel(False))
    backend.normalizer = normalizers.Lowercase()
    return backend


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (lambda: trained(splitting(r"\w+|\W")), "no rule of llama.cpp that splits by"),
        (lambda: trained(splitting(r"\p{N}{2}", *RULES["gpt-2"])), "knows no rule"),
        (lambda: trained(pre_tokenizers.ByteLevel(True)), "add_prefix_space"),
        (lambda: trained(pre_tokenizers.Whitespace()), "Whitespace"),
        (lambda: trained(splitting(*RULES["qwen2"]), ignore_merges=True), "ignore_merges"),
        (lambda: trained(pre_tokenizers.Metaspace(split=False)), "with byte tokens"),
        (lambda: trained(pre_tokenizers.Metaspace(split=False), byte_fallback=True), "byte tokens"),
        (_lowercasing, "Lowercase"),
        (lambda: Tokenizer(models.WordLevel({"a": 0, "?": 1}, unk_token="?")), "WordLevel"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_follow_is_refused_in_the_plan(backend, cause, source):
    with pytest.raises(bitkiln.BitkilnError, match=f"would not read text.*{cause}"):
        bitkiln.plan(source(wrapped(backend())), type="gguf")


def test_merges_that_sentencepiece_would_not_make_are_refused(pieces, source, refusal):
    vocab, merges = pieces
    backend = Tokenizer(models.BPE(vocab, [*{a + b: (a, b) for a, b in merges}.values()]))
    backend.model.byte_fallback, backend.pre_tokenizer = True, pre_tokenizers.Metaspace(split=False)
    assert "merges by other rules" in refusal(source(wrapped(backend)), type="gguf")


def test_a_tokenizer_that_is_missing_or_too_large_is_refused(source, refusal):
    folder = source(tiny.tokenizer(), padding=-20)
    assert "embedding has only 240 rows" in refusal(folder, type="gguf")
    (folder / "tokenizer.json").unlink()
    assert "has no tokenizer" in refusal(folder, type="gguf")


def test_every_stop_token_and_template_reaches_the_file(source, make):
    tokenizer, stops = tiny.tokenizer(), ["<|im_end|>", "<stop1>", "<stop2>", "<stop3>"]
    tokenizer.add_tokens([*stops, "<other>"], special_tokens=True)
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}
    folder, ids = source(tokenizer), tokenizer.convert_tokens_to_ids(stops)
    generation = {"eos_token_id": ids, "temperature": 0.5, "top_k": 20, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    out = make(folder, type="gguf_f16")
    assert llama_cpp.stop_tokens(llama_cpp.file_in(out)) == {tokenizer.eos_token_id, *ids}
    found = llama_cpp.metadata(out)
    assert found["tokenizer.chat_template"] == "{{ messages[0].content }}"
    assert found["tokenizer.chat_template.tool_use"] == "{{ tools }}"
    assert (found["general.sampling.temp"], found["general.sampling.top_k"]) == (0.5, 20)
    assert found["tokenizer.ggml.token_type"][-6:] == [3, 5, 5, 5, 5, 5]
