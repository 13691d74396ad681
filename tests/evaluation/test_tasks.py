"""Each task's figures, against whole models that the stock libraries load and feed."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard
from PIL import Image

import bitkiln
from bitkiln.evaluation import transcripts
from bitkiln.evaluation.summary import summarized
from bitkiln.evaluation.transcripts import word_error
from bitkiln.inputs.text import passages, windows
from bitkiln.inputs.text.corpus import Corpus
from bitkiln.planning.rehearsal.verdicts import WALKED
from bitkiln.records.results.quality import Quality
from support import kinds, stock

PROMPTS = {"query": "find: ", "document": "text: "}


@pytest.fixture(autouse=True)
def _few_inputs(few_windows, monkeypatch):
    monkeypatch.setattr(windows, "CALIBRATION_WINDOWS", 4)
    monkeypatch.setattr(transcripts, "_MOST_TOKENS", 11)
    with torch.no_grad():
        yield


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def compared(pair, inputs):
    return bitkiln.compare(*pair, text=inputs).results[0].quality


def check_labels(quality, pair, logits_of):
    p, q = (logits_of(stock.load_fp32(folder)).log_softmax(-1) for folder in pair)
    assert quality.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.02)
    assert quality.top1 == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item())


def check_vectors(quality, first, second):
    cosines = torch.cosine_similarity(first.double(), second.double(), dim=-1)
    assert 1 - quality.cosine == pytest.approx(1 - cosines.mean().item(), rel=0.02)
    assert 1 - quality.worst_cosine == pytest.approx(1 - cosines.min().item(), rel=0.02)


def in_fp32(model):
    for layer in model.modules():
        layer.compute_dtype = torch.float32
        # On such a CPU bitsandbytes computes in bf16, whatever the dtype.
        layer.support_avx512bf16_for_cpu = False
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"pooling": ("cls", "max", "mean_sqrt_len_tokens"), "project": True},
        {"pooling": ("weightedmean", "mean"), "prompts": PROMPTS, "include_prompt": False},
    ],
)
def test_embeddings_go_through_the_models_own_modules(settings, quantized, texts, make, tmp_path):
    from sentence_transformers import SentenceTransformer

    source = kinds.save_embedder(tmp_path / "source", quantized("bare")[0], **settings)
    pair, (file, lines) = (source, make(source)), texts
    models = [in_fp32(SentenceTransformer(str(folder))) for folder in pair]
    first, second = (
        torch.tensor(np.vstack([m.encode_document(lines[::2]), m.encode_query(lines[1::2])]))
        for m in models
    )
    check_vectors(quality := compared(pair, file), first, second)
    near = [models[0].similarity(v, v).topk(5).indices[:, 1:].tolist() for v in (first, second)]
    kept = sum(len({*one} & {*other}) for one, other in zip(*near, strict=True))
    assert (quality.neighbours, quality.neighbour_overlap) == (4, kept / 64)
    assert ModelCard.load(pair[1] / "README.md").data.library_name == "sentence-transformers"


@pytest.mark.parametrize("saved", ["bare", "masked", "classifier"])
def test_an_embedding_model_may_name_a_class_with_a_head(saved, quantized, texts, make, tmp_path):
    from sentence_transformers import SentenceTransformer

    source = kinds.save_embedder(tmp_path / "source", quantized("bare")[0], "mean")
    config = json.loads((source / "config.json").read_text())
    # As all-mpnet-base-v2, which has no weights for the head.
    config["architectures"] = [kinds.MODELS["masked" if saved == "bare" else saved][0]]
    (source / "config.json").write_text(json.dumps(config))
    shutil.copy(quantized(saved)[0] / "model.safetensors", source)
    pair, (file, lines) = (source, make(source, keep=["layer.0.output"])), texts
    models = (in_fp32(SentenceTransformer(str(folder))) for folder in pair)
    check_vectors(compared(pair, file), *(m.encode(lines, convert_to_tensor=True) for m in models))


def test_a_language_model_with_pooling_is_an_embedding_model(quantized, texts, make, tmp_path):
    source = shutil.copytree(quantized("decoder_embedder")[0], tmp_path / "source")
    listed = [{"path": "", "type": "a.Transformer"}, {"path": "1_Pooling", "type": "a.Pooling"}]
    (source / "modules.json").write_text(json.dumps(listed))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    pair, (file, lines) = (source, make(source)), texts
    inputs = [kinds.tokenizer()(line, return_tensors="pt") for line in lines]
    bodies = (stock.load_fp32(folder).model for folder in pair)
    vectors = (torch.stack([body(**one)[0][0, -1] for one in inputs]) for body in bodies)
    check_vectors(compared(pair, file), *vectors)
    (source / "modules.json").write_text(json.dumps([*listed, {"path": "2", "type": "a.LSTM"}]))
    assert not bitkiln.plan(source).task


def test_a_reranker_is_judged_by_its_order(quantized, texts):
    from scipy.stats import spearmanr
    from sentence_transformers import CrossEncoder

    pair, (file, lines) = quantized("reranker"), texts
    asked = [one for group in passages.pairs(Corpus("", lines), 12) for one in group]
    first, second = (in_fp32(CrossEncoder(str(f))).predict(asked).reshape(12, 6) for f in pair)
    quality = compared(pair, file)
    expected = sum(spearmanr(*rows).statistic for rows in zip(first, second, strict=True)) / 12
    assert quality.rank_correlation == pytest.approx(expected) != 1
    assert quality.top1 == pytest.approx((first.argmax(1) == second.argmax(1)).mean())


@pytest.mark.parametrize("name", ["classifier", "multi_label", "tagger", "masked"])
def test_labels_of_text(name, quantized, texts):
    def logits_of(model):
        rows = []
        for line in texts[1]:
            ids = kinds.tokenizer()(line, return_tensors="pt").input_ids
            counted = slice(4, -1, 7) if name == "masked" else slice(1, -1)
            if name == "masked":
                ids[0, counted] = kinds.tokenizer().mask_token_id
            found = model(ids).logits
            if name == "multi_label":
                found = torch.stack([found[0].sigmoid(), 1 - found[0].sigmoid()], 1).log()
            rows.append(found[0, counted] if found.ndim == 3 else found)
        return torch.cat(rows)

    check_labels(compared(quantized(name), texts[0]), quantized(name), logits_of)


def test_an_answer_is_a_choice_of_start_and_end(quantized, texts):
    asked = [one for group in passages.pairs(Corpus("", texts[1]), 12, 2) for one in group]
    inputs = [kinds.tokenizer()(*one, truncation=True, return_tensors="pt") for one in asked]

    def logits_of(model):
        rows = [row[0] for one in inputs for row in model(**one)[:2]]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1e4)

    check_labels(compared(quantized("answers"), texts[0]), quantized("answers"), logits_of)


@pytest.mark.parametrize("name", sorted(WALKED - {"wav2vec2"}))
def test_pictures(name, quantized, tmp_path):
    pair, folder = quantized(name), kinds.pictures(tmp_path / "pictures")
    shown, given = [Image.open(path) for path in sorted(folder.iterdir())], {}
    if name in ("clip", "siglip"):
        given = {"text": ["a", "bb", "ccc", "dddd"], "padding": "max_length", "max_length": 48}
        for number, caption in enumerate(given["text"]):
            (folder / f"{number}.txt").write_text(caption)
    inputs = tf.AutoProcessor.from_pretrained(pair[0])(images=shown, return_tensors="pt", **given)
    quality = compared(pair, folder)
    assert not quality.notes
    if name == "vit":
        return check_labels(quality, pair, lambda model: model(**inputs).logits)
    outputs = [stock.load_fp32(folder)(**inputs) for folder in pair]
    vectors = (torch.cat([o.image_embeds, o.text_embeds]) if given else o[1] for o in outputs)
    return check_vectors(quality, *vectors)


def test_a_picture_in_the_prompt_is_measured_beside_the_text(quantized, tmp_path):
    pair, folder = quantized("llava"), kinds.pictures(tmp_path / "pictures", 1)
    (folder / "0.txt").write_text("Some coloured squares.")
    inputs = tf.AutoProcessor.from_pretrained(pair[0])(
        Image.open(folder / "0.png"),
        "<image>Describe this picture.\nSome coloured squares.",
        return_tensors="pt",
    )
    p, q = (stock.load_fp32(f)(**inputs).logits[0, -23:-1].log_softmax(-1) for f in pair)
    quality = compared(pair, folder)
    assert quality.picture_kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.02)
    assert (quality.kind, quality.tokens) == ("text", 4 * 128)


@pytest.mark.parametrize("name", ["whisper", "wav2vec2", "sounds"])
def test_recordings(name, quantized, tmp_path):
    pair, auto = quantized(name), tf.AutoFeatureExtractor if name == "sounds" else tf.AutoProcessor
    processor = auto.from_pretrained(pair[0])
    quality = compared(pair, kinds.recordings(tmp_path / "audio"))
    heard = processor([*map(kinds.sound, range(4))], sampling_rate=16000, return_tensors="pt")
    models, follow, counted = [stock.load_fp32(folder) for folder in pair], {}, ...
    if name == "whisper":
        settings = {"return_dict_in_generate": True, "force_unique_generate_call": True}
        tokens = [model.generate(**heard, **settings).sequences for model in models]
        follow = {"decoder_input_ids": tokens[0][:, :-1]}
        # The padding after a transcript's end does not count.
        counted = (tokens[0][:, :-1] == 2).cumsum(1) == 0
    else:
        tokens = [model(**heard).logits.argmax(-1) for model in models]
    check_labels(quality, pair, lambda model: model(**heard, **follow).logits[counted])
    if name != "sounds":
        said = (processor.batch_decode(t, skip_special_tokens=name == "whisper") for t in tokens)
        assert quality.word_error == word_error(*said) > 0


@pytest.mark.parametrize(
    ("expected", "found", "rate"),
    [
        (["Hello, world!"], ["hello world"], 0),
        (["a b c d", "e"], ["a x c d d", ""], 3 / 5),
        (["\u4f60\u597d\u4e16\u754c"], ["\u4f60\u597d\u4e16"], 1 / 4),
    ],
)
def test_word_error_counts_edits(expected, found, rate):
    assert word_error(expected, found) == rate


@pytest.mark.parametrize(
    ("kind", "figures", "verdict"),
    [
        ("embedding", {"cosine": 0.9997, "neighbour_overlap": 0.99}, "hard to tell"),
        ("embedding", {"cosine": 0.9878, "neighbour_overlap": 0.82}, "noticeably"),
        ("embedding", {"cosine": 0.9999, "neighbour_overlap": 0.0}, "far"),
        ("ranking", {"rank_correlation": 0.976, "top1": 0.96}, "close"),
        ("transcription", {"kl": 0.073, "word_error": 0.176}, "noticeably"),
        ("text", {"kl": 0.01, "top1": 0.99, "picture_kl": 0.6}, "far"),
    ],
)
def test_the_worst_figure_decides_the_verdict(kind, figures, verdict):
    assert summarized(Quality(kind=kind, layers=(), **figures)).summary.startswith(
        f"This model is {verdict}"
    )


@pytest.mark.parametrize("name", ["bare", "vit", "whisper", *slow("reranker", "clip", "llava")])
def test_calibrating_on_inputs_of_the_models_kind_helps(name, quantized, make, tmp_path):
    source, nearest = quantized(name)
    write = kinds.recordings if name == "whisper" else kinds.pictures
    files = None if name in ("bare", "reranker") else write(tmp_path / "files")
    out = make(source, method="calibrated", calibration=files, measure=name == "whisper")
    errors = (
        row.layers[-1].error for row in bitkiln.compare(source, out, nearest, text=files).results
    )
    assert next(errors) < 0.9 * next(errors)
    assert re.match(r"\d+ (passages|pairs|pictures|clips) from", make.report.calibration.inputs)
    if name == "whisper":
        assert make.report.calibration.inputs == "3 clips from private data"
        assert make.report.quality.inputs == "1 clip from private data that no calibration saw"


@pytest.mark.parametrize("name", sorted(kinds.MODELS.keys() - {"decoder_embedder", "multi_label"}))
def test_the_cards_snippet_does_the_models_job(name, quantized, monkeypatch, capsys):
    out = quantized(name)[1]
    monkeypatch.chdir(out.parent)
    card = (out / "README.md").read_text()
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)\n```", card, re.S)[1], {})
    assert capsys.readouterr().out
    assert "vLLM" not in card or name in ("llava", "bare", "reranker", "whisper", "classifier")


@pytest.mark.parametrize("type", ["w8a16", *slow("w4a16", "fp8", "nvfp4", "int8")])
@pytest.mark.parametrize("name", ["bare", "reranker"])
def test_sentence_transformers_runs_the_snippet_of_each_type(
    name, type, quantized, texts, make, tmp_path, monkeypatch
):
    source, lines = quantized(name)[0], texts[1]
    if name == "bare":
        source = kinds.save_embedder(tmp_path / "source", source, "mean")
    card = (make(source, type=type) / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)\n```", card, re.S)[1], names := {})
    results = (
        m.encode(lines) if name == "bare" else m.predict([("Why?", line) for line in lines])
        for m in (names["model"], names["model"].__class__(str(source)))
    )
    assert np.corrcoef(*map(np.ravel, results))[0, 1] > (0.98 if "8" in type else 0.7)


def test_default_pictures_reach_the_card_with_their_credit(quantized, make):
    card = (make(quantized("vit")[0], method="calibrated", measure=True) / "README.md").read_text()
    assert "pictures" in make.report.calibration.text
    assert make.report.quality.summary in card
    assert "8 pictures from scikit-image" in card
    assert "Rachel Michetti" in card


def test_speech_without_recordings_asks_for_them(quantized, make, refusal, auto_calibrates):
    source, out = quantized("whisper")
    assert "calibrated on recordings" in refusal(source, method="calibrated")
    with pytest.raises(bitkiln.BitkilnError, match="compared on recordings"):
        bitkiln.compare(source, out)
    make(source, method="auto", measure=True)
    assert make.report.quality.kind == "weights"
    assert any("With no recordings" in note for note in make.report.notes)


def test_inputs_of_another_kind_are_refused_in_the_plan(quantized, tiny_folder, texts, tmp_path):
    pictures = kinds.pictures(tmp_path / "pictures")
    for source, given, words in [
        (quantized("vit")[0], texts[0], "takes pictures"),
        (quantized("whisper")[0], pictures, "takes audio"),
        (quantized("bare")[0], pictures, "takes text"),
        (tiny_folder(), pictures, "takes text"),
    ]:
        with pytest.raises(bitkiln.BitkilnError, match=words):
            bitkiln.plan(source, method="calibrated", calibration=given)


def test_another_head_is_not_compared(quantized):
    with pytest.raises(bitkiln.BitkilnError, match="another head"):
        bitkiln.compare(quantized("classifier")[0], quantized("reranker")[1])


def test_the_plan_names_the_option_that_shrinks_what_stays_dense(quantized):
    from bitkiln.wording.units import human_bytes

    source = quantized("bare")[0]
    size = human_bytes(bitkiln.plan(source, dtype="bf16").output_bytes)
    assert f'With dtype="bf16" the output would take {size}.' in bitkiln.plan(source).notes[-1]
    assert "stay dense" not in " ".join(bitkiln.plan(source, type="none").notes)
