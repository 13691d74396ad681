"""Calibration data in the forms that people keep it."""

import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

import bitkiln
from bitkiln import BitkilnError
from bitkiln.inputs.text import datasets, parquet
from bitkiln.inputs.text.corpus import open_corpus
from bitkiln.inputs.text.render import render
from bitkiln.records.access import Access
from support import tiny

TEXTS = [f'Load {n} is fired slowly; it says "hot, très hot".\nThen it cools.' for n in range(5)]
LINES = [text.replace("\n", " ") for text in TEXTS]
ASK, REPLY = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Heat."}
CALL = {"type": "function", "function": {"name": "log", "arguments": {"note": "hot"}}}
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
AGENT = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]({{ m.reasoning_content }})"
    "{{ m.content }}{% for call in m.tool_calls %}<{{ call.function.arguments.note }}>{% endfor %}"
    "{% endfor %}"
)


@pytest.fixture
def read(tmp_path):
    def corpus(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_corpus(str(tmp_path / name), Access())

    return corpus


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table_of(rows, **options):
    csv.writer(stream := io.StringIO(), **options).writerows(rows)
    return stream.getvalue()


def parquet_of(rows, **options):
    table = pyarrow.Table.from_pylist(rows) if isinstance(rows, list) else rows
    pyarrow.parquet.write_table(table, stream := io.BytesIO(), **options)
    return stream.getvalue()


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Why?", "input": "", "output": "Heat."},
        {"instruction": "Why?", "context": None, "response": "Heat.", "category": "qa"},
        {"Prompt ": "Why?", "Completion": "Heat."},
        {"question": "Why?", "answer": "Heat."},
        {"input": "Why?", "output": "Heat."},
        {"prompt": [ASK], "completion": [REPLY]},
        {"prompt": "Why?", "chosen": [ASK, REPLY], "rejected": [ASK]},
        {"conversation": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Heat."}]},
        {"messages": json.dumps([ASK, REPLY])},
    ],
    ids=lambda row: " ".join(row),
)
def test_a_request_and_its_answer_are_a_chat_in_every_file_format(row, read):
    cells = [json.dumps(value) if isinstance(value, list) else value for value in row.values()]
    files = {
        "a.jsonl": lines_of([row, row]),
        "a.json": json.dumps({"version": 1, "data": [row, row]}, indent=2),
        "a.jsonl.gz": gzip.compress(lines_of([row, row]).encode()),
        "a.parquet": parquet_of([row, row]),
        "a.csv": table_of([row, cells, cells]),
    }
    for name, content in files.items():
        assert read(name, content).documents == [[ASK, REPLY]] * 2, name


def test_a_system_prompt_and_an_input_are_kept(read):
    row = {
        "system": "Be brief.",
        "instruction": "Why?",
        "input": "Clay.",
        "output": "Heat.",
        "id": 7,
    }
    corpus = read("a.jsonl", lines_of([row]))
    assert [turn["content"] for turn in corpus.documents[0]] == [
        "Be brief.",
        "Why?\n\nClay.",
        "Heat.",
    ]
    assert (corpus.fields, corpus.unread) == (("system", "instruction", "input", "output"), ("id",))


@pytest.mark.parametrize(
    "answer",
    [
        {"content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"thinking": "Hm.", "function_call": {"name": "log", "arguments": '{"note": "hot"}'}},
        {
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "name": "log", "input": {"note": "hot"}},
            ]
        },
    ],
)
def test_tool_calls_and_reasoning_reach_the_text_with_any_template(answer, read):
    row = {"messages": [ASK, {"role": "assistant"} | answer], "tools": [{"name": "logger"}]}
    documents, tokenizer = read("a.jsonl", lines_of([row])).documents, tiny.tokenizer()
    tokenizer.chat_template = AGENT
    assert (
        render(documents, tokenizer)[0] == '[{"name": "logger"}][user]()Why?[assistant](Hm.)<hot>'
    )
    for tokenizer.chat_template in (PLAIN, None):
        text = render(documents, tokenizer)[0]
        assert [text.count(words) for words in ("logger", "Why?", "Hm.", '"note": "hot"')] == [
            1
        ] * 4


def test_tables_read_the_same_however_they_were_saved(read):
    chance = random.Random(0)
    for _ in range(300):
        name = chance.choice(["text", " Text", "TEXT ", "body"])
        others = {"id": "17", "": "0", "Added on": "1.2.2024 10:00", "label": "very good"}
        header = [name, *chance.sample(sorted(others), chance.randint(0, 4))]
        chance.shuffle(header)
        # Without a known name, only a header as wide as its rows can be told from a title.
        header = header if name != "body" else sorted(header, key=bool)
        rows = [header, *([others.get(column, text) for column in header] for text in TEXTS)]
        blank = chance.choice([[], [""] * len(header)])
        if name != "body" or len(header) > 1:
            rows[:0] = chance.choice([[], [["Kiln notes", *blank[1:]], blank]])
        rows.insert(chance.randint(3, len(rows)), blank)
        separator = chance.choice(",;\t|")
        quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        text = chance.choice(["", f"sep={separator}\r\n"])
        text += table_of(rows, delimiter=separator, quoting=quoting)
        content = text.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert read("a.csv", content).documents == TEXTS, text


def test_space_around_the_text_changes_no_token(read):
    def text_of(name, content):
        return render(read(name, content).documents, tiny.tokenizer())[0]

    assert text_of("a.txt", "\r\none\r\n\r\ntwo\r\n \r\n") == "one\n\ntwo"
    assert text_of("a.csv", "text\n one \ntwo\t") == "one\n\ntwo"


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setenv("BITKILN_MAX_CALIBRATION_ROWS", "3")
    with pytest.raises(BitkilnError, match="BITKILN_MAX_CALIBRATION_ROWS"):
        read("a.csv", "text\na\nb\nc\nd")


def test_tables_as_people_type_them(read):
    assert read("a.csv", "\n".join(["text", *LINES])).documents == LINES
    assert read("a.csv", table_of([[text] for text in TEXTS])).documents == TEXTS
    assert read("a.csv", table_of(enumerate(TEXTS))).documents == TEXTS
    assert read("a.csv", 'id, text\n1, "one, two"\n2\nid, text\n3, four').documents == [
        "one, two",
        "four",
    ]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", table_of([("id", "title", "body"), (1, *TEXTS[:2])]), '"title" or "body"'),
        ("a.jsonl", lines_of([{"en": TEXTS[0], "de": TEXTS[1]}]), '"en" or "de"'),
        ("a.csv", "id,score\n1,2\n3,4", '"id" or "score"'),
        ("a.csv", "id,text\n1,fine\n2,one, two", "Line 3 of a.csv has 3 cells"),
        ("a.csv", 'id,text\n1,fine\n2,"one\n3,two', "after line 2 .* not closed"),
        ("a.csv", "text,Text\none,two", "two columns"),
        ("a.csv", "text\ncafé".encode("cp1252"), "Save it as UTF-8"),
        ("a.xlsx", b"PK", "Save it as CSV"),
        ("a.parquet", b"PAR1", "not a readable Parquet"),
        ("a.parquet", parquet_of([{"id": 1}]), "no column of text"),
        ("a.json", '[\n{"text": "a"},\n]', "line 3|line 2"),
        ("a.txt.gz", gzip.compress(b"abc")[:-3], "not a whole gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_what_is_unclear_is_named(name, content, words, read):
    with pytest.raises(BitkilnError, match=words):
        read(name, content)


@pytest.mark.parametrize("name", ["train.csv", "train.json", "train.parquet"])
def test_a_large_hub_dataset_gives_its_first_rows(name, hub, monkeypatch):
    for module in (datasets, parquet):
        monkeypatch.setattr(module, "HEAD_BYTES", 1000)
    rows = [{"prompt": f"Why {n}?", "completion": TEXTS[0]} for n in range(500)]
    content = {
        "train.csv": table_of([rows[0], *(row.values() for row in rows)]),
        "train.json": json.dumps(rows),
        "train.parquet": parquet_of(rows, row_group_size=50),
    }
    hub.add_repo("acme/rows", {name: content[name]}, dataset=True)
    found = [[turn["content"] for turn in d] for d in open_corpus("acme/rows", Access()).documents]
    assert 5 < len(found) < 100
    assert found == [[*row.values()] for row in rows[: len(found)]]


def test_a_digest_follows_the_content_and_not_the_name(read):
    chat = lines_of([{"messages": [ASK, REPLY | {"tool_calls": [CALL]}]}])
    assert read("a.jsonl", chat).digest == read("b.jsonl", chat).digest
    assert read("a.jsonl", chat).digest != read("a.jsonl", chat.replace("hot", "cold")).digest


def repeated(value, times):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(0, times), [value])


def one_list(items):
    return pyarrow.ListArray.from_arrays([0, len(items)], items)


BOMBS = {
    "one value": lambda: {"text": ["a" * 3_000_000]},
    "many rows": lambda: {"text": repeated("a" * 200_000, 2000)},
    "many turns": lambda: {
        "messages": one_list(
            pyarrow.StructArray.from_arrays([repeated("a" * 200_000, 2000)], ["c"])
        )
    },
    "empty items": lambda: {"messages": one_list(pyarrow.nulls(200_000, pyarrow.string()))},
}


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize("bomb", BOMBS)
def test_a_small_parquet_file_is_not_decoded_to_a_huge_one(bomb, on_hub, read, hub, monkeypatch):
    monkeypatch.setenv("BITKILN_MAX_CALIBRATION_MB", "1")
    content = parquet_of(pyarrow.table(BOMBS[bomb]()), compression="zstd", store_schema=False)
    assert len(content) < 5000
    hub.add_repo("acme/rows", {"train.parquet": content}, dataset=True)
    decoded, batches = [], pyarrow.parquet.ParquetFile.iter_batches

    def counted(*arguments, **options):
        for batch in batches(*arguments, **options):
            decoded.append(batch.nbytes)
            yield batch

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", counted)
    with pytest.raises(BitkilnError, match=r"decode to .* BITKILN_MAX_CALIBRATION_MB"):
        open_corpus("acme/rows", Access()) if on_hub else read("a.parquet", content)
    assert sum(decoded) < 1_000_000


@pytest.mark.parametrize(
    "documents",
    [
        lambda: [[ASK, REPLY | {"content": "word " * 4_000_000}]],
        lambda: [[ASK, REPLY | {"reasoning_content": "word " * 4_000_000}]],
        lambda: [[ASK, REPLY | {"content": "word " * 200}] * 20_000],
        lambda: [[REPLY | {"content": "word " * 38_000}], *["a"] * 9] * 100,
    ],
    ids=["one turn", "reasoning", "many turns", "in step with the sampling"],
)
def test_huge_chats_are_sampled_before_they_are_tokenized(documents):
    (tokenizer := tiny.tokenizer()).chat_template = PLAIN
    text, share = render(documents(), tokenizer)
    assert 1_000_000 < len(text) < 4_000_000
    assert text.count("word") / share == pytest.approx(4_000_000, rel=0.1)


def test_the_plan_says_what_was_read(tiny_folder, tmp_path):
    (path := tmp_path / "a.csv").write_text(
        table_of([("id", "text"), *enumerate(["ab " * 100] * 4)])
    )
    plan = bitkiln.plan(tiny_folder(), method="calibrated", calibration=path)
    assert (
        'Calibration reads "text" from 4 rows of private data: 1,202 tokens, and runs on 1,024. '
        'It leaves out "id".'
    ) in plan.notes
    path.write_text("text\nhi")
    with pytest.raises(BitkilnError, match="only 2 tokens"):
        bitkiln.plan(tiny_folder(), method="calibrated", calibration=path)
