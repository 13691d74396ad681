"""ggml's tensor types: the fields of each block, and which values each can hold."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitkiln.formats.base import Codec
from bitkiln.formats.gguf import kernels
from bitkiln.formats.gguf.grids import NON_LINEAR, BlockGrid, KGrid, NonLinearGrid
from bitkiln.numerics import rounding
from bitkiln.numerics.grid import COARSE_SCALE, Grid, Rounded
from bitkiln.records.tensors import TensorInfo

_HALF = torch.finfo(torch.float16)


@dataclass(frozen=True)
class _Parts:
    """One block to a row: codes, fp16 scale and minimum as bytes, and their steps from zero."""

    q: Tensor
    d: Tensor
    m: Tensor
    s: Tensor
    n: Tensor


class Blocks(Codec):
    casts = False

    def __init__(
        self, name: str, block_bytes: int, grid: Grid, fields: Callable[[_Parts], list[Tensor]]
    ) -> None:
        self.name, self.block_bytes, self._grid, self._fields = name, block_bytes, grid, fields
        self.group, self.has_offsets = grid.group, grid.has_offsets
        self.block = 256 if isinstance(grid, KGrid) else 32
        self.effort = 1 if isinstance(grid, BlockGrid) else 4
        self.max_level = abs(grid.max_level)

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        return {"weight": TensorInfo((rows, columns // self.block * self.block_bytes), "U8")}

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return self._grid

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        codes, stored = rounded.codes.view(-1, self.block), rounded.scales.stored
        lowest = self._grid.steps[0] if isinstance(self._grid, KGrid) else 0

        def field(*names: str) -> Tensor:
            """Empty where the type has no such field."""
            found = next((stored[name] for name in names if name in stored), codes[:, :0])
            # Flat, since the last stride of a single column may be anything.
            flat = found.flatten().contiguous()
            flat = flat.view(torch.uint8) if flat.dtype == torch.float16 else (flat - lowest).byte()
            return flat.view(len(codes), len(flat) // len(codes))

        names = (("scales", "unit"), ("offsets", "offset_unit"), ("steps",), ("offset_steps",))
        fields = self._fields(_Parts(codes, *(field(*name) for name in names)))
        return {"weight": torch.cat(fields, 1).view(len(rounded.codes), -1)}


def pack_field(codes: Tensor, shift: int, width: int, run: int) -> Tensor:
    """`width` bits of each code from bit `shift` up, one block to a row.

    Of each `run` bytes, code t goes to byte t mod `run`, at bit `width` x (t div `run`).
    """
    runs = codes.contiguous().view(-1, 8 // width, run)
    out = codes.new_empty(len(runs), run)
    if rounding.fused(codes) and run % 8 == 0:
        words, packed = (tensor.view(torch.uint64).numpy() for tensor in (runs, out))
        kernels.pack_field(words, np.uint64(shift), np.uint64(width), packed)
    elif rounding.fused(codes) and run == width == 1:
        words = runs.view(-1).view(torch.uint64).numpy()
        kernels.pack_bit(words, np.uint64(shift), out.view(-1).numpy())
    else:
        places = codes.new_tensor(range(0, 8, width))[:, None]
        out = ((runs >> shift & (1 << width) - 1) << places).sum(1, dtype=torch.uint8)
    return out.view(len(codes), -1)


def _four_bit(p: _Parts) -> list[Tensor]:
    return [p.d, p.m, pack_field(p.q, 0, 4, 16)]


def _five_bit(p: _Parts) -> list[Tensor]:
    return [p.d, p.m, pack_field(p.q, 4, 1, 1), pack_field(p.q, 0, 4, 16)]


def _q2_k(p: _Parts) -> list[Tensor]:
    return [p.s | p.n << 4, pack_field(p.q, 0, 2, 32), p.d, p.m]


def _q3_k(p: _Parts) -> list[Tensor]:
    steps = pack_field(p.s, 0, 4, 8), pack_field(p.s, 4, 2, 4)
    return [pack_field(p.q, 2, 1, 32), pack_field(p.q, 0, 2, 32), *steps, p.d]


def _q4_k(p: _Parts) -> list[Tensor]:
    """Eight pairs of 6-bit steps in 12 bytes. The last four's top bits go with the first four."""
    (s, last_s), (n, last_n) = p.s.chunk(2, 1), p.n.chunk(2, 1)
    steps = s | last_s >> 4 << 6, n | last_n >> 4 << 6, last_s & 15 | last_n << 4
    return [p.d, p.m, *steps, pack_field(p.q, 0, 4, 32)]


def _q5_k(p: _Parts) -> list[Tensor]:
    *head, low = _q4_k(p)
    return [*head, pack_field(p.q, 4, 1, 32), low]


def _q6_k(p: _Parts) -> list[Tensor]:
    return [pack_field(p.q, 0, 4, 64), pack_field(p.q, 4, 2, 32), p.s ^ 128, p.d]


def _iq4_xs(p: _Parts) -> list[Tensor]:
    return [p.d, pack_field(p.s, 4, 2, 1), pack_field(p.s, 0, 4, 1), pack_field(p.q, 0, 4, 16)]


CODECS = {
    codec.name: codec
    for codec in (
        Blocks("Q8_0", 34, BlockGrid(8, has_offsets=False), lambda p: [p.d, p.q - 127]),
        Blocks("Q5_1", 24, BlockGrid(5, has_offsets=True), _five_bit),
        Blocks("Q5_0", 22, BlockGrid(5, has_offsets=False), _five_bit),
        Blocks("Q4_1", 20, BlockGrid(4, has_offsets=True), _four_bit),
        Blocks("Q4_0", 18, BlockGrid(4, has_offsets=False), _four_bit),
        Blocks("IQ4_NL", 18, NonLinearGrid(), _four_bit),
        Blocks("IQ4_XS", 136, KGrid(NON_LINEAR, 32, range(-32, 32)), _iq4_xs),
        Blocks("Q2_K", 84, KGrid(range(4), 16, range(16)), _q2_k),
        Blocks("Q3_K", 110, KGrid(range(-4, 4), 16, range(-32, 32)), _q3_k),
        Blocks("Q4_K", 144, KGrid(range(16), 32, range(64)), _q4_k),
        Blocks("Q5_K", 176, KGrid(range(32), 32, range(64)), _q5_k),
        Blocks("Q6_K", 210, KGrid(range(-32, 32), 16, range(-128, 128)), _q6_k),
    )
}


def holds(kind: str, peak: float) -> bool:
    """Whether a tensor whose largest magnitude is `peak` survives as fp16 or as a block type."""
    if codec := CODECS.get(kind):
        # Loaders multiply scale and code in fp16, and that product may span twice the peak.
        return not peak or COARSE_SCALE * codec.max_level <= peak <= 0.49 * _HALF.max
    return not peak or _HALF.smallest_normal <= peak <= _HALF.max
