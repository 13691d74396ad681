"""ggml's codebook types: their grids, and the fields of each block of 256 weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bitkiln.formats.base import Codec
from bitkiln.numerics.codebook.grid import RUN, CodebookGrid, Signs
from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.records.tensors import TensorInfo

_SHIFT = 0.125


@dataclass(frozen=True)
class _Parts:
    """One block to a row, as integers."""

    unit: Tensor
    """The bits of its fp16."""
    entries: Tensor
    """In IQ1, an entry that is shifted down has 2,048 added."""
    signs: Tensor
    """Eight bits for each run."""
    steps: Tensor
    """Counted from zero."""


Field = tuple[Tensor, int]
"""Values [blocks, count], and how many of their low bits are stored."""


def _stream(times: int, *fields: Field) -> Tensor:
    """Bytes, from the lowest bit. Each field is cut in `times` pieces, which take turns."""
    bits = []
    for values, width in fields:
        places = torch.arange(width, dtype=values.dtype, device=values.device)
        bits.append((values[..., None] >> places & 1).byte().view(len(values), times, -1))
    eights = torch.cat(bits, 2).view(len(bits[0]), -1, 8)
    return (eights << torch.arange(8).to(eights)).sum(2, dtype=torch.uint8)


def _each(*fields: Field) -> list[Tensor]:
    return [_stream(1, field) for field in fields]


def _iq2_xxs(p: _Parts) -> list[Tensor]:
    return [*_each((p.unit, 16)), _stream(8, (p.entries, 8), (p.signs, 7), (p.steps, 4))]


def _iq2_xs(p: _Parts) -> list[Tensor]:
    return _each((p.unit, 16), (p.entries | p.signs << 9, 16), (p.steps, 4))


def _iq2_s(p: _Parts) -> list[Tensor]:
    return _each((p.unit, 16), (p.entries, 8), (p.signs, 8), (p.entries >> 8, 2), (p.steps, 4))


def _iq3_xxs(p: _Parts) -> list[Tensor]:
    return [*_each((p.unit, 16), (p.entries, 8)), _stream(8, (p.signs, 7), (p.steps, 4))]


def _iq3_s(p: _Parts) -> list[Tensor]:
    return _each((p.unit, 16), (p.entries, 8), (p.entries >> 8, 1), (p.signs, 8), (p.steps, 4))


def _iq1_s(p: _Parts) -> list[Tensor]:
    rest = _stream(8, (p.entries >> 8, 3), (p.steps, 3), (p.entries[:, ::4] >> 11, 1))
    return [*_each((p.unit, 16), (p.entries, 8)), rest]


def _iq1_m(p: _Parts) -> list[Tensor]:
    nibbles = p.unit >> torch.arange(0, 16, 4).to(p.unit)
    return [*_each((p.entries, 8), (p.entries >> 8, 4)), _stream(4, (p.steps, 3), (nibbles, 4))]


class Codebook(Codec):
    """`factor` times an entry of the `gguf` package's grid is a level."""

    casts, block, in_runs, effort = False, 256, True, 100

    def __init__(
        self,
        name: str,
        block_bytes: int,
        group: int,
        signs: Signs,
        factor: float,
        fields: Callable[[_Parts], list[Tensor]],
    ) -> None:
        self.name, self.block_bytes, self.group = name, block_bytes, group
        self._signs, self._factor, self._fields = signs, factor, fields

    @cached_property
    def _grid(self) -> CodebookGrid:
        import gguf

        stock = getattr(gguf.quants, self.name)
        stock.init_grid()
        book = torch.tensor(stock.grid, device="cpu").view(stock.grid_shape) * self._factor
        if self._signs != "none":
            return CodebookGrid(self.name, book[None], self._signs, self.group, 31)
        # In IQ1_S a group chooses its shift, and in IQ1_M each run.
        books = torch.stack([book + _SHIFT, book - _SHIFT])
        books = books.flatten(0, 1)[None] if self.name == "IQ1_M" else books
        return CodebookGrid(self.name, books, self._signs, self.group, 15)

    @cached_property
    def _numbers(self) -> tuple[Tensor, Tensor]:
        """The entries' keys in order, and the number of each."""
        entries = self._grid.books.flatten(0, 1)
        levels = entries.new_tensor(self._grid.levels)
        keys, numbers = _keys(torch.searchsorted(levels, entries)).sort()
        return keys, numbers.int()

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        return {"weight": TensorInfo((rows, columns // self.block * self.block_bytes), "U8")}

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return self._grid

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        codes, stored = rounded.codes.reshape(-1, self.block), rounded.scales.stored
        count, blocks = len(self._grid.levels), len(codes)
        minus = (codes < count // 2) & (self._signs != "none")
        sizes = torch.where(minus, count - 1 - codes, codes)
        keys, numbers = (own.to(codes.device) for own in self._numbers)
        runs = sizes.view(blocks, -1, self._grid.books.shape[2])
        parts = _Parts(
            unit=stored["unit"].reshape(blocks, 1).view(torch.int16).int(),
            entries=numbers[torch.searchsorted(keys, _keys(runs))],
            signs=_stream(1, (minus.byte(), 1)).int().view(blocks, self.block // RUN),
            steps=stored["steps"].reshape(blocks, -1).int() // 2,
        )
        return {"weight": torch.cat(self._fields(parts), 1).view(len(rounded.codes), -1)}


def _keys(runs: Tensor) -> Tensor:
    """One number for each run of codes, which are under 16."""
    places = 4 * torch.arange(runs.shape[-1], device=runs.device)
    return (runs.long() << places).sum(-1)


CODEBOOKS = {
    codec.name: codec
    for codec in (
        Codebook("IQ1_S", 50, 32, "none", 1, _iq1_s),
        Codebook("IQ1_M", 56, 16, "none", 1, _iq1_m),
        Codebook("IQ2_XXS", 66, 32, "even", 1 / 8, _iq2_xxs),
        Codebook("IQ2_XS", 74, 16, "even", 1 / 8, _iq2_xs),
        Codebook("IQ2_S", 82, 16, "free", 1 / 8, _iq2_s),
        Codebook("IQ3_XXS", 98, 32, "even", 1 / 4, _iq3_xxs),
        Codebook("IQ3_S", 110, 32, "free", 1, _iq3_s),
    )
}
