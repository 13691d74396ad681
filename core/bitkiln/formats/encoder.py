"""One weight, from the source's values to its codec's tensors."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from bitkiln.formats.base import ChunkedCodec, Codec, Format, stored_key
from bitkiln.model.adapter.merge import Merged
from bitkiln.model.stacks import unsplit
from bitkiln.numerics.dtypes import DTYPE_NAMES, TORCH_DTYPES, checked_cast, checked_chunks
from bitkiln.numerics.grid import Grid, Rounded, Scales
from bitkiln.numerics.jit import in_order
from bitkiln.numerics.solver.scale_search import search_scales
from bitkiln.numerics.sparsity import SparsityTally
from bitkiln.numerics.survival import sampled_columns
from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Weight
from bitkiln.storage.tensors.source import Chunked

T = TypeVar("T")
CHUNK = 1 << 21
"""How many weights are rounded at once: few enough to stay in the processor's cache."""
# More threads would only wait for the one that reads.
_MOST_THREADS = 8
# Under one global scale, fp8 scales span a factor of 2^18.
_SHARED_RANGE = 2.0**-17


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
        """The weight as [outputs, inputs], on the device."""
        values = self.cast(weight, self._tensors.read(weight.key).to(self._device))
        return (values.mT if weight.transposed else values).reshape(weight.matrix)

    def read(self, weight: Weight) -> Tensor:
        """`read_matrix`, with the inputs in the file's order."""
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
                peak = max(self.peak(other.key) for other in self._bundles[weight.bundle])
            if 0 < self.peak(weight.key) < peak * _SHARED_RANGE:
                raise BitkilnError(
                    f"{weight.key} reaches only {self.peak(weight.key):.3g}. In {weight.codec} it "
                    f"shares a scale with a layer that reaches {peak:.3g}, and would become "
                    "zeros. ",
                    Use("type", ("w4a16", "fp8")),
                    ".",
                )
            return torch.tensor(peak, dtype=values.dtype, device="cpu").item()

        return self._format.codec(weight).grid(values, bundle_peak)

    def pack(self, weight: Weight, rounded: Rounded) -> dict[str, Tensor]:
        packed = self._format.codec(weight).pack(rounded)
        return _by_key(weight, {name: tensor.cpu() for name, tensor in packed.items()})

    def is_adapted(self, weight: Weight) -> bool:
        tensors = unsplit(self._tensors)
        return isinstance(tensors, Merged) and tensors.has_factors(weight.key)

    def sample(self, weight: Weight, values: Tensor) -> dict[str, Tensor]:
        """Some columns of an adapted weight's rounded values, to measure the adapter's survival."""
        if not self.is_adapted(weight):
            return {}
        columns = sampled_columns(values.shape[1]).to(values.device)
        return {sample_key(weight): values[:, columns].cpu()}

    def nearest(
        self, weight: Weight, sparsity: SparsityTally, threads: int = 1
    ) -> dict[str, Chunked]:
        """The packed tensors of rounding to nearest, with a `sample`."""
        codec, places = self._format.codec(weight), self._sampled_places(weight)
        sample = torch.empty(places.shape, dtype=torch.float32, device=self._device)
        spread = partial(in_order, threads=min(threads, weight.numel // CHUNK, _MOST_THREADS))

        def encode(values: Tensor, start: int = 0) -> dict[str, Tensor]:
            if not len(places) and (packed := codec.nearest_packed(values)):
                return _by_key(weight, packed)
            grid = self.grid(weight, values)
            rounded = grid.nearest(values)
            if (
                len(places)
                and (inside := (start <= places) & (places < start + values.numel())).any()
            ):
                sample[inside] = _values_at(grid, rounded, places[inside] - start)
            return self.pack(weight, rounded)

        chunks = self._runs(weight, codec.block or codec.group, sparsity)
        if codec.block:
            packed = _joined(weight, codec, spread(lambda chunk: encode(*chunk), chunks))
        elif isinstance(codec, ChunkedCodec) and not len(places):
            pieces = spread(lambda chunk: codec.round_chunk(chunk[0]), chunks)
            packed = _by_key(weight, codec.join(list(pieces), *weight.matrix))
        else:
            sparsity.add_if_sparse(values := self.read(weight))
            packed = {key: Chunked.of(tensor) for key, tensor in encode(values).items()}
        return packed | ({sample_key(weight): Chunked.of(sample.cpu())} if len(places) else {})

    def weighted(
        self, weight: Weight, importance: Tensor, sparsity: SparsityTally, threads: int = 1
    ) -> dict[str, Chunked]:
        """As `nearest`, with scales searched under an `importance` [matrices, inputs].

        For a codec that has a `block`.
        """
        (rows, width), codec = weight.matrix, self.codec(weight)
        samples: list[Tensor] = []
        order = self.column_order(weight)

        def pieces() -> Iterator[tuple[Tensor, Tensor]]:
            """Whole rows of one matrix each."""
            left, done, size = torch.empty(0, device=self._device), 0, rows // len(importance)
            for chunk, _ in self._runs(weight, codec.block, sparsity):
                left = torch.cat([left, chunk.view(-1)])
                while count := min(len(left) // width, size - done % size):
                    yield left[: count * width].view(count, width), importance[done // size]
                    left, done = left[count * width :], done + count

        def encode(values: Tensor, weighs: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
            grid = self.grid(weight, values)
            weighs = weighs.to(values)
            rounded = grid.round_on(values, search_scales(values, weighs, grid), weighs)
            back = slice(None) if order is None else order.argsort()
            sample = self.is_adapted(weight) and self.sample(weight, grid.values(rounded)[:, back])
            return self.pack(weight, rounded), sample or {}

        def packed() -> Iterator[dict[str, Tensor]]:
            spread = min(threads, _MOST_THREADS)
            for tensors, sample in in_order(lambda piece: encode(*piece), pieces(), threads=spread):
                samples.extend(sample.values())
                yield tensors

        joined = _joined(weight, codec, packed())
        return joined | ({sample_key(weight): Chunked.of(torch.cat(samples))} if samples else {})

    def _runs(
        self, weight: Weight, size: int, sparsity: SparsityTally
    ) -> Iterator[tuple[Tensor, int]]:
        """The values of `read` in chunks [runs, `size`], each with its flat start index."""
        chunks: Iterable[Tensor]
        if weight.transposed or self._format.column_order(weight) is not None:
            chunks = self.read(weight).view(-1).split(CHUNK)
        else:
            chunks = self._chunks(weight.key, weight.dtype if self.codec(weight).casts else None)
        start = 0
        for chunk in chunks:
            sparsity.add_if_sparse(runs := chunk.view(-1, size))
            yield runs, start
            start += len(chunk)

    def _sampled_places(self, weight: Weight) -> Tensor:
        """The sample's indices in the flattened matrix, whose inputs are in the file's order."""
        if not self.is_adapted(weight):
            return torch.empty(0, device=self._device)
        rows, width = weight.matrix
        columns, order = sampled_columns(width).to(self._device), self.column_order(weight)
        starts = torch.arange(rows, device=self._device)[:, None] * width
        return starts + (columns if order is None else order.argsort()[columns])

    def revised(self, weight: Weight) -> Weight:
        return self._format.revised(weight, self.peak)

    def peak(self, key: str) -> float:
        """The largest magnitude."""
        if key not in self._peaks:
            for _ in self._chunks(key):
                pass
        return self._peaks[key]

    def _chunks(self, key: str, dtype: str | None = None) -> Iterator[Tensor]:
        reads, count = self._tensors.chunks(key), self._tensors.infos[key].numel
        chunks = (chunk for read in reads for chunk in read.to(self._device).split(CHUNK))
        self._peaks[key] = yield from checked_chunks(chunks, count, dtype, key)


def sample_key(weight: Weight) -> str:
    """The sample's key among the packed tensors. The writer takes it out."""
    return f"{weight.key} sample"


def _by_key(weight: Weight, by_suffix: Mapping[str, T]) -> dict[str, T]:
    return {stored_key(weight.key, suffix): by_suffix[suffix] for suffix in sorted(by_suffix)}


def _joined(
    weight: Weight, codec: Codec, chunks: Iterable[dict[str, Tensor]]
) -> dict[str, Chunked]:
    infos = _by_key(weight, codec.shapes(*weight.matrix))
    if weight.role != "stack":
        pieces = list(chunks)
        return {key: Chunked(info, [one[key] for one in pieces]) for key, info in infos.items()}
    # Formats rearrange a stack, which would be held twice if they had to join it first.
    whole = {
        key: torch.empty(info.shape, dtype=TORCH_DTYPES[info.dtype], device="cpu")
        for key, info in infos.items()
    }
    filled = 0
    for chunk in chunks:
        for key, rows in chunk.items():
            whole[key].view(-1, rows.shape[1])[filled : filled + len(rows)] = rows
        filled += len(rows)
    return {key: Chunked.of(tensor) for key, tensor in whole.items()}


def _values_at(grid: Grid, rounded: Rounded, places: Tensor) -> Tensor:
    scales, offsets = rounded.scales.values, rounded.scales.offsets
    groups = places[:, None] // (rounded.codes.numel() // scales.numel())
    own = Scales(scales.take(groups), offsets=None if offsets is None else offsets.take(groups))
    return grid.values(Rounded(rounded.codes.take(places[:, None]), own))[:, 0]
