"""The sparse-bitmask and 2:4 bitmask forms that compressed-tensors once wrote."""

from functools import partial

import numpy as np
import torch

from bitkiln.formats.reading.layer import Layer, layers_with
from bitkiln.formats.reading.packed import Packed, Unpacked
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.source import TensorSource

_PARTS = ("compressed", "bitmask", "shape", "row_offsets")


class Expanded(Unpacked):
    """`stored` with the zeros put back. Values keep their dtype: they may be a quant's codes."""

    def __init__(self, stored: TensorSource) -> None:
        super().__init__(stored, [_sparse(layer) for layer in layers_with(stored, "bitmask")], "U8")
        for key, weight in self.packed.items():
            self._infos[key] = TensorInfo(weight.shape, stored.infos[weight.parts[0]].dtype)

    def read(self, key: str) -> torch.Tensor:
        return self.packed[key].decode() if key in self.packed else super().read(key)


def _sparse(layer: Layer) -> Packed:
    rows, width = layer.shape("bitmask", 2, "U8")
    kept = layer.info("compressed").shape
    layer.require(layer.info("shape").numel == 2, "is not a matrix")
    # The earliest versions put these suffixes after the weight's whole key.
    key = layer.name.removesuffix(".weight") + ".weight"
    parts, decode = layer.keys(*_PARTS), partial(_decode, layer)
    if len(kept) == 2:
        return Packed(key, (rows, 2 * kept[1]), parts, "2:4 bitmask", decode)
    return Packed(key, (rows, 8 * width), parts, "sparse bitmask", decode, padding=7)


def _decode(layer: Layer) -> torch.Tensor:
    rows, columns = (int(side) for side in layer.read("shape").flatten().tolist())
    layer.expect("bitmask", (rows, -(-columns // 8)))
    bits = np.unpackbits(layer.read("bitmask").numpy(), axis=1, count=columns, bitorder="little")
    kept = layer.read("compressed").flatten()
    layer.require(np.count_nonzero(bits) == len(kept), "has a bitmask that does not fit its values")
    # torch cannot scatter float8, and a zero byte is a zero in it too.
    raw = kept.view(torch.uint8) if kept.element_size() == 1 else kept
    dense = raw.new_zeros(rows, columns).masked_scatter_(torch.from_numpy(bits).bool(), raw)
    return dense.view(kept.dtype)
