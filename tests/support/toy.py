"""A whole output format in one class, outside the package."""

from contextlib import contextmanager
from unittest import mock

import torch

from bitkiln.formats import registry
from bitkiln.formats.base import Codec, stored_key
from bitkiln.formats.hf_checkpoint import HfCheckpoint
from bitkiln.formats.reading import readers
from bitkiln.formats.reading.packed import Packed, Reader
from bitkiln.numerics.grid import Grid
from bitkiln.records.tensors import TensorInfo
from bitkiln.records.types import TYPES, QuantType


class Toy(HfCheckpoint, Codec):
    """Eight levels and an offset, a byte to a code, and the last norm under another name."""

    name, group = "toy3", 32
    reversed_columns = False

    def codecs(self, weight):
        return [self]

    def shapes(self, rows, columns):
        scales = TensorInfo((rows, columns // 32), "F32")
        return {"codes": TensorInfo((rows, columns), "U8"), "scales": scales, "offsets": scales}

    def grid(self, values, peak):
        return Grid(range(8), 32, torch.float32, has_offsets=True)

    def pack(self, rounded):
        return {"codes": rounded.codes, **rounded.scales.stored}

    def column_order(self, weight):
        return torch.arange(weight.matrix[1]).flip(0) if self.reversed_columns else None

    def outputs(self, weight, tensors):
        return {key.replace("model.norm.weight", "last"): value for key, value in tensors.items()}

    def quantization_config(self, weights):
        shapes = {w.key: (w.shape, w.transposed) for w in weights if w.codec}
        return {"quant_method": "toy", "shapes": shapes}

    @staticmethod
    def find(config, stored):
        def packed(key, shape, transposed):
            parts = [stored_key(key, part) for part in ("codes", "scales", "offsets")]

            def decode():
                codes, scales, offsets = map(stored.read, parts)
                values = codes.view(*scales.shape, 32) * scales[..., None] + offsets[..., None]
                values = values.view(*shape[:-2], -1, codes.shape[1])
                values = values.flip(-1) if Toy.reversed_columns else values
                return values.mT if transposed else values

            return Packed(key, tuple(shape), tuple(parts), "toy3", decode)

        shape = stored.infos["last"].shape
        norm = Packed("model.norm.weight", shape, ("last",), "", lambda: stored.read("last"))
        return [norm, *(packed(key, *rest) for key, rest in config["shapes"].items())]


@contextmanager
def registered():
    with (
        mock.patch.object(registry, "_WRITERS", [*registry._WRITERS]),
        mock.patch.object(registry, "READERS", listed := [*readers.READERS]),
        mock.patch.object(readers, "READERS", listed),
        mock.patch.dict(TYPES),
    ):
        kind = QuantType("toy3", "toy", "for a test", "a toy runtime", calibrates=True)
        registry.register([kind], Toy, Reader("toy", Toy.find))
        yield
