"""Seven real models: each card's snippet, and its figure beside that of the stock library.

The quant is loaded with the library's defaults, so it computes in bf16. `-s` shows the figures.
"""

import re
import shutil
from pathlib import Path

import pytest
import soundfile
import torch

import bitkiln
from bitkiln.media import decode, defaults
from bitkiln.text import passages
from bitkiln.text.corpus import default_corpus

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RECORDINGS = Path("/usr/share/pocketsphinx/test/data")


@pytest.fixture
def card(make, monkeypatch, capsys):
    """Quantize to nf4 and run the snippet. Gives the quality, what it printed, and its names."""

    def run(source, **options):
        out = make(source, measure=True, **options)
        monkeypatch.chdir(out.parent)
        code = re.search(r"```python\n(.*?)\n```", (out / "README.md").read_text(), re.S)[1]
        capsys.readouterr()
        exec(code, names := {})
        printed = capsys.readouterr().out
        print(source, printed, make.report.quality.columns(), make.report.quality.summary)
        return make.report.quality, printed, names

    with torch.no_grad():
        yield run


def agree(ours, stock):
    print(f"card {ours:.5f}, stock {stock:.5f}")
    assert ours == pytest.approx(stock, rel=0.1)


def divergence(models, logits_of):
    p, q = (torch.cat([*logits_of(model)]).float().log_softmax(-1) for model in models)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def both(source, quant):
    return type(quant).from_pretrained(source, dtype=torch.float32), quant


def test_minilm(card):
    quality, printed, names = card(MINILM)
    texts, quant = passages.passages(default_corpus("measure"), 128), names["model"]
    vectors = (
        m.encode(texts, batch_size=8, convert_to_tensor=True) for m in (type(quant)(MINILM), quant)
    )
    agree(1 - quality.cosine, 1 - torch.cosine_similarity(*vectors).mean().item())
    assert "1.0000" in printed


def test_calibrating_minilm_halves_its_loss_on_other_text(make, tmp_path):
    # Python's own documentation.
    from pydoc_data.topics import topics

    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    (text := tmp_path / "text.txt").write_text("\n".join(p for p in paragraphs if len(p) > 80))
    quants = [make(MINILM, method=method) for method in ("nearest", "calibrated")]
    nearest, calibrated = (
        row.quality.loss[1] for row in bitkiln.compare(MINILM, quants, text=text).results
    )
    print(f"nearest {nearest:.5f}, calibrated {calibrated:.5f}")
    assert calibrated <= nearest / 2


def test_ms_marco(card):
    from scipy.stats import spearmanr

    quality, printed, names = card(source := "cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [pair for group in passages.pairs(default_corpus("measure"), 24) for pair in group]
    models = type(names["model"])(source), names["model"]
    scores = (model.predict(pairs, batch_size=8).reshape(24, -1) for model in models)
    stock = sum(spearmanr(*rows).statistic for rows in zip(*scores, strict=True)) / 24
    agree(1 - quality.rank_correlation, 1 - stock)
    mars, venus = map(float, printed.strip("[] \n").split())
    assert mars > venus


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE"),
        ("dslim/bert-base-NER", "London"),
    ],
)
def test_labels_of_text(source, answer, card):
    quality, printed, names = card(source)

    def logits_of(model):
        for text in passages.passages(default_corpus("measure"), 128):
            inputs = names["pipe"].tokenizer(text, truncation=True, return_tensors="pt")
            logits = model(**inputs).logits
            yield logits[0, 1:-1] if logits.ndim == 3 else logits

    agree(quality.kl, divergence(both(source, names["pipe"].model), logits_of))
    assert answer in printed


def test_vit(card):
    quality, printed, names = card(source := "google/vit-base-patch16-224")
    whole = map(decode.picture, defaults.default_pictures("measure"))
    views = [view for picture in whole for view in defaults.crops(picture, 2)]
    inputs = names["pipe"].image_processor(views, return_tensors="pt")
    agree(quality.kl, divergence(both(source, names["pipe"].model), lambda m: [m(**inputs).logits]))
    assert "cat" in printed


@pytest.mark.skipif(not RECORDINGS.exists(), reason="apt install pocketsphinx-testdata")
def test_whisper(card, tmp_path):
    (folder := tmp_path / "recordings").mkdir()
    files = sorted(shutil.copy(file, folder) for file in RECORDINGS.glob("*/*.wav"))
    source = "openai/whisper-tiny"
    quality, printed, names = card(source, method="calibrated", calibration=folder)
    sounds = [soundfile.read(file, dtype="float32")[0] for file in files[1::4]]
    heard = names["pipe"].feature_extractor(sounds, sampling_rate=16000, return_tensors="pt")
    models = both(source, names["pipe"].model)
    tokens = models[0].generate(**heard, return_dict_in_generate=True).sequences
    counted = (tokens[:, :-1] == names["pipe"].tokenizer.eos_token_id).cumsum(1) == 0
    # The language and the task follow the first token.
    counted[:, :3] = False
    follow = {"decoder_input_ids": tokens[:, :-1]}
    agree(quality.kl, divergence(models, lambda m: [m(**heard, **follow).logits[counted]]))
    assert printed.strip()


def test_smolvlm(card):
    quality, printed, names = card(source := "HuggingFaceTB/SmolVLM-256M-Instruct")
    processor = names["pipe"].processor
    content = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )

    def logits_of(model):
        for file in defaults.default_pictures("measure")[:4]:
            (picture := decode.picture(file)).thumbnail((512, 512))
            inputs = processor(
                picture, f"{prompt} {file.caption}", do_image_splitting=False, return_tensors="pt"
            )
            length = len(processor.tokenizer(f" {file.caption}").input_ids)
            yield model(**inputs).logits[0, -length - 1 : -1]

    agree(quality.picture_kl, divergence(both(source, names["pipe"].model), logits_of))
    assert "cat" in printed.lower()
