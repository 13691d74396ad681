"""A format from outside the package gets every stage of a job."""

import pytest

import bitkiln
from support import stock, tiny, toy


@pytest.fixture(autouse=True)
def registered(few_windows):
    with toy.registered():
        yield


def test_it_is_planned_calibrated_measured_and_described(tiny_folder, make):
    plan = bitkiln.plan(tiny_folder(), type="toy3")
    assert {weight.codec for weight in plan.quantized} == {"toy3"}
    assert "toy3" in plan.types
    make(tiny_folder(), type="toy3", measure=True)
    nearest = make.report.quality.kl
    out = make(tiny_folder(), type="toy3", method="calibrated", measure=True)
    assert 0 < make.report.quality.kl < 0.7 * nearest
    assert make.report.output_bytes == plan.output_bytes
    tensors = stock.tensors_of(out)
    assert tensors["last"].equal(tiny.build().model.norm.weight)
    assert tensors["model.layers.0.mlp.up_proj.codes"].unique().tolist() == list(range(8))
    card = (out / "README.md").read_text()
    assert "a toy runtime" in card and make.report.quality.summary in card


def test_its_output_is_checked(tiny_folder, refusal, monkeypatch):
    monkeypatch.setattr(toy.Toy, "pack", lambda self, rounded: {"codes": rounded.codes})
    assert "scales is missing" in refusal(tiny_folder(), type="toy3")
