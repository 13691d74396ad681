"""One weight, from the source's values to its codec's tensors."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.base import Codec, Format, stored_key
from bitkiln.numerics.dtypes import DTYPE_NAMES, TORCH_DTYPES, checked_cast, require_finite
from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.numerics.sparsity import SparsityTally
from bitkiln.records.plan import Weight

CHUNK = 1 << 22
"""How many weights a codec with blocks takes at once."""


class Encoder:
    def __init__(
        self, format: Format[Any], weights: Sequence[Weight], device: torch.device
    ) -> None:
        self._tensors = format.source.tensors
        self._format = format
        self._device = device
        self._bundles: dict[str, list[Weight]] = {}
        for weight in weights:
            self._bundles.setdefault(weight.bundle, []).append(weight)
        self._peaks: dict[str, float] = {}
        self._finding_peak = threading.Lock()

    def codec(self, weight: Weight) -> Codec:
        return self._format.codec(weight)

    def column_order(self, weight: Weight) -> Tensor | None:
        order = self._format.column_order(weight)
        return None if order is None else order.to(self._device)

    def read_matrix(self, weight: Weight) -> Tensor:
        """As [outputs, inputs], on the device."""
        values = self.cast(weight, self._tensors.read(weight.key).to(self._device))
        return (values.mT if weight.transposed else values).reshape(weight.matrix)

    def read(self, weight: Weight) -> Tensor:
        """The same, with the inputs in the file's order."""
        values, order = self.read_matrix(weight), self.column_order(weight)
        return values.contiguous() if order is None else values[:, order]

    def cast(self, weight: Weight, values: Tensor) -> Tensor:
        """Finite values, as the weight's codec takes them."""
        casts = self._format.codec(weight).casts
        return checked_cast(
            values, weight.dtype if casts else DTYPE_NAMES[values.dtype], weight.key
        )

    def grid(self, weight: Weight, values: Tensor) -> Grid:
        def bundle_peak() -> float:
            with self._finding_peak:
                peak = max(map(self.peak, self._bundles[weight.bundle]))
            return torch.tensor(peak, dtype=values.dtype, device="cpu").item()

        return self._format.codec(weight).grid(values, bundle_peak)

    def pack(self, weight: Weight, rounded: Rounded) -> dict[str, Tensor]:
        packed = self._format.codec(weight).pack(rounded)
        return {stored_key(weight.key, name): packed[name].cpu() for name in sorted(packed)}

    def nearest(self, weight: Weight, sparsity: SparsityTally) -> dict[str, Tensor]:
        """The packed tensors of plain rounding."""

        def encode(values: Tensor) -> dict[str, Tensor]:
            sparsity.add_if_sparse(values)
            return self.pack(weight, self.grid(weight, values).nearest(values))

        codec = self._format.codec(weight)
        if not codec.block:
            return encode(self.read(weight))
        rearranged = weight.transposed or self._format.column_order(weight) is not None
        chunks = self.read(weight).view(-1).split(CHUNK) if rearranged else self._chunks(weight)
        packed, filled = _empty(weight, codec), 0
        for chunk in chunks:
            blocks = self.cast(weight, chunk) if codec.casts else chunk
            for key, rows in encode(blocks.view(-1, codec.block)).items():
                packed[key].view(-1, rows.shape[1])[filled : filled + len(rows)] = rows
            filled += len(chunk) // codec.block
        return packed

    def peak(self, weight: Weight) -> float:
        """The largest magnitude."""
        if weight.key not in self._peaks:
            for _ in self._chunks(weight):
                pass
        return self._peaks[weight.key]

    def _chunks(self, weight: Weight) -> Iterator[Tensor]:
        peak = 0.0
        for read in self._tensors.chunks(weight.key):
            for chunk in read.to(self._device).split(CHUNK):
                bounds = require_finite(torch.stack(torch.aminmax(chunk)), weight.key)
                peak = max(peak, bounds.abs().max().item())
                yield chunk
        self._peaks[weight.key] = peak


def _empty(weight: Weight, codec: Codec) -> dict[str, Tensor]:
    return {
        stored_key(weight.key, name): torch.empty(
            info.shape, dtype=TORCH_DTYPES[info.dtype], device="cpu"
        )
        for name, info in sorted(codec.shapes(*weight.matrix).items())
    }
