"""Seven real models: each card's snippet, and its figure beside that of the stock library.

The quant is loaded by the snippet, so it computes in bf16. `-s` shows the figures.
"""

import re
import shutil
from pathlib import Path

import pytest
import soundfile
import torch

import bitkiln
from bitkiln.inputs.media import decode, defaults
from bitkiln.inputs.text import passages
from bitkiln.inputs.text.corpus import default_corpus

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
        cat = Path(defaults.__file__).with_name("pictures") / "chelsea.jpg"
        code = re.sub(r"Image\.new\(.*\)", f"Image.open({str(cat)!r})", code)
        capsys.readouterr()
        exec(code, names := {})
        printed = capsys.readouterr().out
        print(source, printed, make.report.quality.columns(), make.report.quality.summary)
        monkeypatch.setattr(torch.nn.functional, "linear", wide_linear)
        return make.report.quality, printed, names

    with torch.no_grad():
        yield run


def wide_linear(inputs, weight, bias=None, linear=torch.nn.functional.linear):
    """A bf16 product sums in fp32 too, but a CPU without bf16 takes nine times as long over it."""
    wide = (None if one is None else one.float() for one in (inputs, weight, bias))
    return linear(*wide).to(inputs.dtype)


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


@pytest.mark.parametrize("source", [MINILM, "intfloat/e5-small-v2"])
def test_calibrating_halves_an_embedding_models_loss_on_other_text(source, make, tmp_path):
    # Python's own documentation.
    from pydoc_data.topics import topics

    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    (text := tmp_path / "text.txt").write_text("\n".join(p for p in paragraphs if len(p) > 80))
    quants = [make(source, method=method) for method in ("nearest", "calibrated")]
    nearest, calibrated = (r.quality for r in bitkiln.compare(source, quants, text=text).results)
    print(source, nearest.columns(), calibrated.columns())
    assert 1 - calibrated.cosine <= (1 - nearest.cosine) / 2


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
        texts = sorted(passages.passages(default_corpus("measure"), 128), key=len)
        for at in range(0, len(texts), 16):
            inputs = names["pipe"].tokenizer(
                texts[at : at + 16], padding=True, truncation=True, return_tensors="pt"
            )
            logits = model(**inputs).logits
            for row, length in zip(logits, inputs.attention_mask.sum(1), strict=True):
                yield row[1 : length - 1] if row.ndim == 2 else row[None]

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
@pytest.mark.parametrize("method", ["nearest", "calibrated"])
def test_whisper(method, card, make, tmp_path):
    (folder := tmp_path / "recordings").mkdir()
    files = sorted(shutil.copy(file, folder) for file in RECORDINGS.glob("*/*.wav"))
    source = "openai/whisper-tiny"
    if method == "calibrated":
        quality, printed, names = card(source, method=method, calibration=folder)
        files = files[1::4]
        for file in set(map(str, folder.iterdir())) - set(map(str, files)):
            Path(file).unlink()
        plain = bitkiln.compare(source, make(source), text=folder).results[0]
        print(f"nearest {plain.kl:.5f}")
        assert quality.kl < plain.kl / 2
    else:
        _, printed, names = card(source)
        quality = bitkiln.compare(source, make.report.path, text=folder).results[0].quality
        print(quality.columns(), quality.summary)
    sounds = [soundfile.read(file, dtype="float32")[0] for file in files]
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
