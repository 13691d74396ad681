import json
import math
import shutil

import pytest
import torch

import bitkiln
from bitkiln.inputs.text import windows
from bitkiln.inputs.text.corpus import default_corpus
from bitkiln.model.skeleton import Skeleton
from bitkiln.output import collection, plots
from bitkiln.planning.cost import measuring
from support import stock, tiny

pytestmark = pytest.mark.usefixtures("few_windows")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama", "nf4"),
        ("gemma3", "w4a16"),
        ("gpt2", "fp4"),
        ("t5", "nf4"),
        ("llava", "nvfp4"),
        ("qwen3_moe", "fp8"),
    ],
)
def test_figures_agree_with_whole_models_from_the_stock_loader(name, kind, tiny_folder, make):
    source = tiny_folder(name)
    out = make(source, type=kind, measure=True)
    skeleton = Skeleton(stock.config_of(source))
    cut = windows.cut_windows(default_corpus("measure"), tiny.tokenizer(), skeleton, 4)
    inputs = windows.model_inputs(cut, skeleton)
    with torch.no_grad():
        p, q = (
            stock.load_fp32(folder)(**inputs).logits.log_softmax(-1) for folder in (source, out)
        )
    kl, following = (p.exp() * (p - q)).sum(-1), [*inputs.values()][-1][:, 1:, None]
    quality = make.report.quality
    assert quality.tokens == kl.numel()
    assert quality.kl == pytest.approx(kl.mean().item(), rel=0.02)
    assert quality.kl_p99 == pytest.approx(kl.quantile(0.99).item(), rel=0.05)
    assert quality.kl_error == pytest.approx(kl.mean(1).std().item() / 2, rel=0.1)
    assert quality.top1 == pytest.approx(
        (p.argmax(-1) == q.argmax(-1)).float().mean().item(), abs=0.02
    )
    for found, scores in ((quality.original_perplexity, p), (quality.perplexity, q)):
        assert found == pytest.approx(
            math.exp(-scores[:, :-1].gather(2, following).mean()), rel=0.01
        )
    assert ("activations" in " ".join(make.report.notes)) == (kind == "fp8")


def test_the_figures_reach_the_card_the_report_and_a_plot(tiny_folder, make, monkeypatch):
    monkeypatch.setattr(collection, "plot_layers", plots.plot_layers)
    out = make(tiny_folder(), measure=None)
    quality, card = make.report.quality, (out / "README.md").read_text()
    stored = json.loads((out / "bitkiln-report.json").read_text())
    assert (stored["version"], stored["quality"]["kl"]) == (1, quality.kl)
    assert [row["name"] for row in stored["quality"]["layers"]] == [
        "model.layers.0",
        "model.layers.1",
    ]
    assert sorted(path.name for path in out.iterdir()) == stored["files"]
    assert f"{quality.kl:.3g}" in card
    assert quality.summary in card
    assert "WARNING" not in card
    assert (out / "bitkiln-error.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_that_cannot_be_run_gets_weight_error_and_no_other_figure(tiny_folder, make):
    name = "whisper"
    out = make(tiny_folder(name), measure=True)
    before, after = (dict(stock.load_fp32(f).named_parameters()) for f in (tiny_folder(name), out))
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    expected = tiny.distance(
        *(torch.cat([side[key].view(-1) for key in changed]) for side in (after, before))
    )
    quality = make.report.quality
    assert quality.weight_error == pytest.approx(expected, rel=0.01)
    assert (quality.kind, quality.kl, quality.perplexity) == ("weights", None, None)
    assert "KL" not in (out / "README.md").read_text()


def test_a_broken_tokenizer_does_not_fail_the_job(tiny_folder, make, tmp_path):
    source = shutil.copytree(tiny_folder(), tmp_path / "source")
    (source / "tokenizer.json").write_text("{}")
    make(source, measure=True)
    assert make.report.quality.kind == "weights"
    assert any("tokenizer cannot be loaded" in note for note in make.report.notes)


def test_plain_rounding_that_is_asked_for_skips_a_slow_measurement(tiny_folder, make, monkeypatch):
    monkeypatch.setattr(measuring, "AUTO_MEASURE_SECONDS", 0)
    assert bitkiln.plan(tiny_folder(), method="nearest", measure=True).measure
    out = make(tiny_folder(), method="nearest", measure=None)
    assert make.report.quality is None
    assert "Quality was not measured" in (out / "README.md").read_text()


def test_an_output_that_is_far_off_gets_a_warning(make, tmp_path):
    out = make(tiny.save(tmp_path / "source", initializer_range=1.0), type="fp4", measure=True)
    assert make.report.quality.kl > 0.5
    assert "[!WARNING]" in (out / "README.md").read_text().partition("## Use")[0]
