import pytest
import torch
import transformers as tf
from PIL import Image

import bitkiln
from bitkiln.commands.generate import answer_prompt
from bitkiln.records.access import Access
from bitkiln_ui.views import comparison_view
from support import kinds, stock


def answer(source, prompt="", file=None):
    return answer_prompt([str(source)], prompt, Access(), file=file, max_new_tokens=3)[0].text


def ranked(text):
    return {name: float(score) for score, name in (row.split("  ") for row in text.split("\n"))}


@pytest.mark.parametrize(
    ("name", "task", "prompt"),
    [
        ("classifier", "text-classification", "Fine."),
        ("multi_label", "text-classification", "Fine."),
        ("vit", "image-classification", ""),
    ],
)
def test_labels_are_those_of_the_pipeline(name, task, prompt, quantized, tmp_path):
    source = quantized(name)[0]
    file = None if prompt else kinds.pictures(tmp_path / "pictures", 1) / "0.png"
    rows = tf.pipeline(task, str(source))(prompt or Image.open(file), top_k=5)
    expected = {row["label"]: row["score"] for row in rows}
    assert ranked(answer(source, prompt, file)) == pytest.approx(expected, abs=1e-3)


def test_similarities_are_to_the_first_text(quantized):
    source, texts = quantized("bare")[0], ["a cat", "a dog", "1234567"]
    model = stock.load_fp32(source)
    vectors = [model(**kinds.tokenizer()(t, return_tensors="pt"))[0].mean(1) for t in texts]
    cosines = torch.cosine_similarity(vectors[0], torch.cat(vectors[1:])).tolist()
    expected = dict(zip(texts[1:], cosines, strict=True))
    assert ranked(answer(source, "a cat | a dog\n1234567")) == pytest.approx(expected, abs=1e-3)


def test_built_in_candidates_and_unlike_models_are_remarked_on(quantized, tiny_folder):
    def remarks(sources, prompt):
        events = []
        answer_prompt([*map(str, sources)], prompt, Access(), max_new_tokens=1, emit=events.append)
        return " ".join(event.message for event in events if event.notice)

    embedder = quantized("bare")[0]
    assert ranked(answer(embedder, "cat|kitten|stock market")).keys() == {"kitten", "stock market"}
    assert not remarks([embedder], "cat|kitten")
    assert "own three sentences" in remarks([embedder], "cat")
    assert "different kinds of model" in remarks([tiny_folder(), embedder], "cat|kitten")


@pytest.mark.parametrize("name", ["wav2vec2", "whisper"])
def test_a_transcript_is_the_stock_one(name, quantized, tmp_path):
    source, file = quantized(name)[0], kinds.recordings(tmp_path / "audio", 1) / "0.wav"
    processor, model = tf.AutoProcessor.from_pretrained(source), stock.load_fp32(source)
    heard = processor(kinds.sound(0), sampling_rate=16000, return_tensors="pt")
    whole = {"return_dict_in_generate": True, "force_unique_generate_call": True}
    tokens = (
        model.generate(**heard, **whole)[0] if name == "whisper" else model(**heard)[0].argmax(-1)
    )
    expected = processor.decode(tokens[0], skip_special_tokens=name == "whisper").strip()
    assert expected
    assert answer(source, file=file).startswith(expected)


@pytest.mark.parametrize(
    ("name", "prompt", "lines"),
    [
        ("reranker", "Why?", 3),
        ("bare", " | ", 3),
        ("nli", "It rains.\nIt is wet.", 3),
        ("tagger", "Ada", 3),
        ("masked", "A [MASK].", 5),
        ("answers", "Who? | Ada did.", 1),
        ("dinov2", "Any", 8),
        ("clip", "one | two", 2),
    ],
)
def test_each_other_kind_shows_its_rows(name, prompt, lines, quantized):
    assert len(answer(quantized(name)[1], prompt).split("\n")) == lines


def test_a_picture_changes_the_answer(quantized, tmp_path):
    source, file = quantized("llava")[0], kinds.pictures(tmp_path / "pictures", 1) / "0.png"
    assert answer(source, "Hi", file) != answer(source, "Hi")


def test_what_does_not_fit_is_said_before_any_weight_is_loaded(quantized, tmp_path, monkeypatch):
    monkeypatch.delattr("bitkiln.commands.generate.load_temporary")
    picture = kinds.pictures(tmp_path / "pictures", 1) / "0.png"
    tf.BertForMultipleChoice(tf.BertConfig(**kinds.TEXT)).save_pretrained(tmp_path / "choice")
    for source, file, words in [
        (quantized("whisper")[0], None, "Give it a recording"),
        (quantized("whisper")[0], picture, "takes no pictures"),
        (quantized("answers")[0], None, "two lines"),
        (quantized("masked")[0], None, "MASK"),
        (quantized("vit")[0], tmp_path / "absent.png", "not a picture"),
        (tmp_path / "choice", None, "nothing to try"),
    ]:
        with pytest.raises(bitkiln.BitkilnError, match=words):
            answer(source, "Hi", file)


def test_a_comparison_shows_the_columns_of_the_task(quantized, texts, tmp_path):
    found = bitkiln.compare(*quantized("bare"), text=texts[0], plot=tmp_path / "plot.svg")
    shown = comparison_view(found)
    assert f"| {found.results[0].quality.cosine:.5f} |" in shown
    assert "16 passages from texts.txt" in shown
    assert "KL" not in shown
    assert "1 - cosine" in (tmp_path / "plot.svg").read_text()
