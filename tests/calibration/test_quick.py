"""The quick method, on tiny models of each kind."""

import pytest
import torch

import bitkiln
from bitkiln.calibration import quick
from bitkiln.model.walk import gradients
from support import kinds, stock, tiny
from support.hub_jobs import weight_files

pytestmark = pytest.mark.usefixtures("few_windows")


def kls(source, *outs):
    return [row.quality.loss[1] for row in bitkiln.compare(source, *outs).results]


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("llama", "nf4,w4a16,nvfp4,q4_0,mlx4"),
        ("gpt2", "nf4"),
        ("t5", "nf4"),
        ("mixtral", "w4a16"),
        *(pytest.param(name, "w4a16", marks=pytest.mark.slow) for name in tiny.MIXTURES),
    ],
)
def test_quick_is_closer_than_nearest(name, types, tiny_folder, make):
    found = {}
    for method in ("nearest", "quick"):
        make(tiny_folder(name), type=types, method=method, measure=True)
        found[method] = [make.report, *make.report.others]
    for plain, ours in zip(*found.values(), strict=True):
        assert ours.quality.kl < 0.8 * plain.quality.kl, ours.recipe.type
        assert not ours.calibration.fallback_layers


@pytest.mark.parametrize("name", ["classifier", "vit", "whisper"])
def test_encoders_and_vision_and_speech_models_take_it(name, make, tmp_path):
    source, given = kinds.save(tmp_path / name, name), {}
    if name == "whisper":
        given = {"calibration": kinds.recordings(tmp_path / "clips")}
    plain, ours = make(source), make(source, method="quick", **given)
    found = bitkiln.compare(source, plain, ours, text=given.get("calibration")).results
    assert found[1].layers[-1].error < 0.9 * found[0].layers[-1].error


def test_a_list_runs_the_model_once_and_changes_no_type(tiny_folder, make, monkeypatch):
    passes, watch = [], quick.watch
    monkeypatch.setattr(quick, "watch", lambda *a, **k: passes.append(1) or watch(*a, **k))
    alone = weight_files(make(tiny_folder(), type="w4a16", method="quick"))
    once = len(passes)
    out = make(tiny_folder(), type="nf4,w4a16,mlx4", method="quick")
    assert len(passes) == 2 * once and weight_files(out / "w4a16") == alone


def test_first_tokens_are_run_alone_too(tiny_folder, make, monkeypatch):
    shapes, watch = set(), quick.watch

    def watched(replay, state, *more, **named):
        shapes.add(tuple(state.inputs["input_ids"].shape))
        return watch(replay, state, *more, **named)

    monkeypatch.setattr(quick, "watch", watched)
    make(tiny_folder(), type="nf4", method="quick", measure=False)
    assert any(rows >= 32 and length == 1 for rows, length in shapes)


def test_an_expert_that_no_token_reaches_borrows_its_layers(tiny_folder, make, monkeypatch):
    def to_the_first(*given, routing_of=quick.routing_of):
        inputs, routes, shares = routing_of(*given)
        return inputs, torch.zeros_like(routes), shares

    source = tiny_folder("mixtral")
    monkeypatch.setattr(quick, "routing_of", to_the_first)
    plain, ours = kls(source, *(make(source, type="w4a16", method=m) for m in ("nearest", "quick")))
    assert ours < 0.85 * plain


def test_unusable_inputs_are_rounded_plainly_and_named(tiny_folder, make, monkeypatch):
    of = quick.LowRankGram.of
    monkeypatch.setattr(quick.LowRankGram, "of", lambda inputs: of(inputs * torch.nan))
    ours = stock.tensors_of(make(tiny_folder(), method="quick"))
    assert len(make.report.calibration.fallback_layers) == 14
    assert all(ours[key].equal(t) for key, t in stock.tensors_of(make(tiny_folder())).items())


def test_a_stray_error_is_not_taken_for_an_attention_without_gradients(
    tiny_folder, make, monkeypatch
):
    def broken(*given):
        raise RuntimeError("torch is partly imported")

    monkeypatch.setattr(gradients.torch.autograd, "grad", broken)
    with pytest.raises(RuntimeError, match="partly imported"):
        make(tiny_folder(), method="calibrated")
