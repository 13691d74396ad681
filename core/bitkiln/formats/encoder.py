"""One weight, from the source's values to its codec's tensors."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.base import Codec, Format, stored_key
from bitkiln.model.adapter.merge import Merged
from bitkiln.model.stacks import unsplit
from bitkiln.numerics.dtypes import DTYPE_NAMES, TORCH_DTYPES, checked_cast, finite_peak
from bitkiln.numerics.grid import Grid, Rounded, Scales
from bitkiln.numerics.sparsity import SparsityTally
from bitkiln.numerics.survival import sampled_columns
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

    def is_adapted(self, weight: Weight) -> bool:
        tensors = unsplit(self._tensors)
        return isinstance(tensors, Merged) and tensors.has_factors(weight.key)

    def sample(self, weight: Weight, values: Tensor) -> dict[str, Tensor]:
        """Of an adapted weight's rounded rows, what shows how much of the adapter is left."""
        if not self.is_adapted(weight):
            return {}
        columns = sampled_columns(values.shape[1]).to(values.device)
        return {sample_key(weight): values[:, columns].cpu()}

    def nearest(self, weight: Weight, sparsity: SparsityTally) -> dict[str, Tensor]:
        """The packed tensors of plain rounding, with a `sample`."""
        places = self._sampled_places(weight)
        sample = torch.empty(places.shape, dtype=torch.float32, device=self._device)

        def encode(values: Tensor, start: int = 0) -> dict[str, Tensor]:
            sparsity.add_if_sparse(values)
            grid = self.grid(weight, values)
            rounded = grid.nearest(values)
            if (
                len(places)
                and (inside := (start <= places) & (places < start + values.numel())).any()
            ):
                sample[inside] = _values_at(grid, rounded, places[inside] - start)
            return self.pack(weight, rounded)

        codec = self._format.codec(weight)
        packed = self._in_chunks(weight, encode) if codec.block else encode(self.read(weight))
        return packed | ({sample_key(weight): sample.cpu()} if len(places) else {})

    def _in_chunks(
        self, weight: Weight, encode: Callable[[Tensor, int], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        codec = self._format.codec(weight)
        rearranged = weight.transposed or self._format.column_order(weight) is not None
        chunks = self.read(weight).view(-1).split(CHUNK) if rearranged else self._chunks(weight)
        packed, filled = _empty(weight, codec), 0
        for chunk in chunks:
            blocks = self.cast(weight, chunk) if codec.casts else chunk
            for key, rows in encode(blocks.view(-1, codec.block), filled * codec.block).items():
                packed[key].view(-1, rows.shape[1])[filled : filled + len(rows)] = rows
            filled += len(chunk) // codec.block
        return packed

    def _sampled_places(self, weight: Weight) -> Tensor:
        """Where the sample lies in the flattened matrix, whose inputs are in the file's order."""
        if not self.is_adapted(weight):
            return torch.empty(0, device=self._device)
        rows, width = weight.matrix
        columns, order = sampled_columns(width).to(self._device), self.column_order(weight)
        starts = torch.arange(rows, device=self._device)[:, None] * width
        return starts + (columns if order is None else order.argsort()[columns])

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
                peak = max(peak, finite_peak(chunk, weight.key))
                yield chunk
        self._peaks[weight.key] = peak


def sample_key(weight: Weight) -> str:
    """It goes with the packed tensors as far as the writer, and into no output."""
    return f"{weight.key} sample"


def _values_at(grid: Grid, rounded: Rounded, places: Tensor) -> Tensor:
    scales, offsets = rounded.scales.values, rounded.scales.offsets
    groups = places[:, None] // (rounded.codes.numel() // scales.numel())
    own = Scales(scales.take(groups), offsets=None if offsets is None else offsets.take(groups))
    return grid.values(Rounded(rounded.codes.take(places[:, None]), own))[:, 0]


def _empty(weight: Weight, codec: Codec) -> dict[str, Tensor]:
    return {
        stored_key(weight.key, name): torch.empty(
            info.shape, dtype=TORCH_DTYPES[info.dtype], device="cpu"
        )
        for name, info in sorted(codec.shapes(*weight.matrix).items())
    }
