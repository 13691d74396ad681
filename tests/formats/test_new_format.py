"""A format from outside the package gets every stage of a job."""

import pytest
import torch

import bitkiln
from bitkiln.formats import registry
from bitkiln.formats.base import Codec
from bitkiln.formats.hf_checkpoint import HfCheckpoint
from bitkiln.formats.reading.layer import layers_with
from bitkiln.formats.reading.packed import Packed, Reader
from bitkiln.numerics.grid import Grid
from bitkiln.records.tensors import TensorInfo
from bitkiln.records.types import TYPES, QuantType
from support import stock, tiny


class Toy(HfCheckpoint, Codec):
    """Eight levels and an offset, a byte to a code, and the last norm under another name."""

    name, group = "toy3", 32

    def codecs(self, weight):
        return [self]

    def shapes(self, rows, columns):
        scales = TensorInfo((rows, columns // 32), "F32")
        return {"codes": TensorInfo((rows, columns), "U8"), "scales": scales, "offsets": scales}

    def grid(self, values, peak):
        return Grid(range(8), 32, torch.float32, has_offsets=True)

    def pack(self, rounded):
        return {"codes": rounded.codes, **rounded.scales.stored}

    def outputs(self, weight, tensors):
        return {key.replace("model.norm.weight", "last"): value for key, value in tensors.items()}

    def quantization_config(self, weights):
        return {"quant_method": "toy"}

    @staticmethod
    def find(config, stored):
        def packed(layer):
            parts = ("codes", "scales", "offsets")

            def decode():
                codes, scales, offsets = map(layer.read, parts)
                values = codes.view(*scales.shape, 32) * scales[..., None] + offsets[..., None]
                return values.view(codes.shape)

            return layer.weight(layer.info("codes").shape, parts, "toy3", decode)

        shape = stored.infos["last"].shape
        norm = Packed("model.norm.weight", shape, ("last",), "", lambda: stored.read("last"))
        return [norm, *map(packed, layers_with(stored, "codes"))]


@pytest.fixture(autouse=True)
def registered(monkeypatch, few_windows):
    for name in ("_WRITERS", "_READERS"):
        monkeypatch.setattr(registry, name, [*getattr(registry, name)])
    kind = QuantType("toy3", "toy", "for a test", "a toy runtime", calibrates=True)
    registry.register([kind], Toy, Reader("toy", Toy.find))
    yield
    del TYPES["toy3"]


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
    monkeypatch.setattr(Toy, "pack", lambda self, rounded: {"codes": rounded.codes})
    assert "scales is missing" in refusal(tiny_folder(), type="toy3")
