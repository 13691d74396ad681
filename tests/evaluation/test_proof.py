"""Figures by subject and by position, and lm-eval's tasks."""

import json
import random

import pytest
import torch
import yaml

import bitkiln
from bitkiln.evaluation import likelihoods
from bitkiln.evaluation.lm_eval import Tasks
from bitkiln.inputs.text import windows
from bitkiln.inputs.text.corpus import default_corpus
from bitkiln.inputs.text.subjects import SUBJECTS
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.access import Access
from bitkiln.records.recipe import Recipe
from bitkiln.source.locate import open_repos
from bitkiln.source.open import open_source
from support import stock, tiny


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("proof")
    source = tiny.save(root / "tiny", max_position_embeddings=2048)
    bitkiln.quantize(source, out=root / "quant", type="w4a16", measure=False)
    return source, root / "quant"


@pytest.fixture
def task(tmp_path):
    chance = random.Random(0)

    def words(count):
        return " ".join(chance.choices(["kiln", "fire", "a", "B", "glaze"], k=count))

    rows = [
        {
            "q": words(chance.randint(1, 9)),
            "choices": [f"{n}{words(n % 2)}" for n in range(4)],
            "right": n % 4,
        }
        for n in range(40)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def save(name="kilns", **changes):
        data = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}
        settings = {"task": name, "dataset_path": "json", "dataset_kwargs": data}
        settings |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "q"}
        settings |= {"doc_to_choice": "choices", "doc_to_target": "right"} | changes
        (file := tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(settings))
        return str(file)

    return save


def test_in_a_chat_only_the_assistants_turns_count():
    tokenizer, corpus = tiny.tokenizer(), default_corpus("measure")
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    config = json.loads(tiny.build(max_position_embeddings=10**6).config.to_json_string())
    cut = corpus, tokenizer, Skeleton(config | {"architectures": ["LlamaForCausalLM"]}), 1
    length = len(windows._tokens(corpus, tokenizer)[0])
    ids, subjects = windows.cut_windows(*cut, length=length), windows.subject_windows(*cut, length)
    chats = (own for own in corpus.documents if not isinstance(own, str))
    answers = "".join(t["content"] for chat in chats for t in chat if t["role"] == "assistant")
    assert tokenizer.decode(ids[subjects == list(SUBJECTS).index("chat")]) == answers


def test_the_card_breaks_its_figure_down(models, make):
    card = (make(models[0], type="nf4", measure=True) / "README.md").read_text()
    quality = make.report.quality
    assert len(quality.by_subject) > 2 and all(
        f"KL on {name}" in card for name in quality.by_subject
    )
    assert min(quality.by_subject.values()) < quality.kl < max(quality.by_subject.values())


def test_long_windows_give_the_stock_loaders_kl_by_position(models, tmp_path):
    (text := tmp_path / "text.txt").write_text("".join(f"Kiln {n * n}. " for n in range(160)))
    found = bitkiln.compare(*models, text=text, context=1200, plot=tmp_path / "kl.png").results[0]
    ids = tiny.tokenizer()(text.read_text(), return_tensors="pt").input_ids[:, :1200]
    p, q = (stock.load_fp32(own)(ids).logits[0].log_softmax(-1) for own in models)
    kl = (p.exp() * (p - q)).sum(-1)
    expected = [
        (150 * (n + 1), pytest.approx(run.mean().item(), rel=0.05))
        for n, run in enumerate(kl.chunk(8))
    ]
    assert list(found.quality.by_position) == expected
    assert found.perplexity == pytest.approx(
        (-q[:-1].gather(1, ids[0, 1:, None])).mean().exp().item(), rel=1e-3
    )
    for context, words in ((1900, "text.txt has only"), (5, "at least 32")):
        with pytest.raises(bitkiln.BitkilnError, match=words):
            bitkiln.compare(*models, text=text, context=context)


def test_every_answer_is_that_of_lm_evals_own_model(models, task, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(likelihoods, "_WALK_VALUES", 1 << 16)
    file, manager, expected = task(), TaskManager(include_defaults=False), []
    for folder in models:
        stock_model = {"pretrained": stock.load_fp32(folder), "tokenizer": tiny.tokenizer()}
        rows = simple_evaluate("hf", stock_model, [file], task_manager=manager, batch_size=8)[
            "samples"
        ]["kilns"]
        expected.append(
            [(int(torch.tensor(r["filtered_resps"])[:, 0].argmax()), r["acc"]) for r in rows]
        )
    source = open_source(open_repos(str(models[1]), Access(), None, None), Recipe(), pickles=False)
    answers = Tasks([file], source, hosted=False).answers(
        source, tiny.tokenizer(), torch.device("cpu"), print
    )
    assert [(own.choice, own.right) for own in answers["kilns"]] == expected[1]
    (found,) = bitkiln.compare(*models, tasks=file, context=32).results[0].accuracies
    assert found.flipped == sum(one[0] != two[0] for one, two in zip(*expected, strict=True))
    assert [found.original, found.accuracy] == [sum(r for _, r in own) / 40 for own in expected]
    with pytest.raises(bitkiln.BitkilnError, match="has no task"):
        Tasks([file], source, hosted=True)


def test_a_card_has_the_table_and_the_line_for_tasks_that_generate(models, task, make, tmp_path):
    writing = task("poems", output_type="generate_until", doc_to_target="q", doc_to_choice=None)
    out = make(models[0], type="q4_0", tasks=[task(), writing])
    card = (out / "README.md").read_text()
    assert f"| {make.report.accuracies[0].flipped} of 40 |" in card
    assert "lm_eval --model gguf" in card and "--tasks poems" in card
    assert str(tmp_path) not in card + (out / "bitkiln-report.json").read_text()
    with pytest.raises(bitkiln.BitkilnError, match="poems has no choices"):
        bitkiln.compare(*models, tasks=writing)
