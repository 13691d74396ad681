import json
import re
from types import SimpleNamespace

import pytest

from bitkiln import BitkilnError
from bitkiln.inputs.text.corpus import Corpus, default_corpus, open_corpus
from bitkiln.inputs.text.windows import cut_for_calibration, cut_windows
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.access import Access
from support import stock, tiny

CHAT = [{"role": "user", "content": "Ça va?"}, {"role": "assistant", "content": "Oui\u2028merci."}]
ROWS = "\n".join(
    json.dumps(row, ensure_ascii=False) for row in ({"text": "naïve 文字"}, {"messages": CHAT})
)
SAVED = {
    "plain": lambda text: text.encode(),
    "marked": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return open_corpus(str(tmp_path / name), Access()).documents


@pytest.mark.parametrize("how", SAVED)
def test_files_read_the_same_however_they_were_saved(how, tmp_path):
    assert read(tmp_path, "a.jsonl", SAVED[how](ROWS)) == ["naïve 文字", CHAT]
    assert read(tmp_path, "a.txt", SAVED[how]("one café\ntwo")) == ["one café\ntwo"]


def test_empty_rows_are_passed_over(tmp_path):
    text = f'\n{{}}\n{{"text": ""}}\n{{"text": null}}\n{{"messages": []}}\n  \n{ROWS}\n\n'
    assert read(tmp_path, "a.jsonl", text.encode()) == ["naïve 文字", CHAT]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b" \n", "is empty"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "Line 2 of a.jsonl"),
        ("a.jsonl", b'{"text": "a"}\n\n{"prompt": "b"}', "Row 3 of a.jsonl"),
        ("a.jsonl", b'{"messages": ["hello"]}', "role and content"),
        ("a.jsonl", b'{"text": ""}', "Every row"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(name, content, words, tmp_path):
    with pytest.raises(BitkilnError, match=words):
        read(tmp_path, name, content)


def test_a_hosted_app_reads_only_an_upload(tmp_path):
    (path := tmp_path / "a.txt").write_text("hello")
    with pytest.raises(BitkilnError, match="no local path"):
        open_corpus(str(path), Access(hosted=True))
    assert open_corpus(str(path), Access(hosted=True), uploaded=True).documents == ["hello"]


def test_the_default_text_is_large_and_shares_no_sentence_with_the_measuring_text():
    def sentences(part):
        documents = default_corpus(part).documents
        texts = [
            d if isinstance(d, str) else "\n".join(turn["content"] for turn in d) for d in documents
        ]
        return {
            s.strip() for text in texts for s in re.split(r"[.\n]", text) if len(s.strip()) > 40
        }

    assert len("".join(sentences("calibration")).encode()) > 100_000
    assert not sentences("calibration") & sentences("measure")


def test_windows_use_the_chat_template_and_never_overlap(tiny_folder):
    tokenizer, skeleton = tiny.tokenizer(), Skeleton(stock.config_of(tiny_folder()))
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    text = "".join(f"{number:05}" for number in range(400))
    cut = cut_windows(Corpus("x", [CHAT, text]), tokenizer, skeleton, 8)
    assert cut.shape == (3, 512)
    whole = f"[user]Ça va?[assistant]Oui\u2028merci.\n\n{text}"
    assert whole.startswith(tokenizer.decode(cut.view(-1)))
    with pytest.raises(BitkilnError, match="only 2 tokens"):
        cut_windows(Corpus("x", ["hi"]), tokenizer, skeleton, 8)


@pytest.mark.parametrize("size", [40, 512, 1535, 2048, 2049, 2563, 2600, 9000])
@pytest.mark.parametrize(("name", "passages"), [("llama", 4), ("t5", 1)])
def test_calibration_takes_passages_in_order_and_no_token_twice(name, passages, size, tiny_folder):
    skeleton = Skeleton(stock.config_of(tiny_folder(name)))
    skeleton.config.vocab_size, skeleton.config.max_position_embeddings = size, 4096

    def positions(text, **options):
        return SimpleNamespace(input_ids=list(range(len(text))))

    positions.bos_token_id = positions.cls_token_id = None
    cut = cut_for_calibration(Corpus("x", ["a" * size]), positions, skeleton, 4)
    assert cut.shape == (max(min(size // 512, 4), 1), min(size, 512))
    assert (cut.view(-1).diff() > 0).all()
    if size == 9000:
        assert ((cut.diff() > 1).sum(1) == passages - 1).all()
        assert cut.max() > 0.7 * size
