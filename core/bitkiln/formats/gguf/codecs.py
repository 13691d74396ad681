"""ggml's tensor types, and which values each can hold."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bitkiln.formats.base import Codec
from bitkiln.formats.gguf import kernels
from bitkiln.numerics import rounding
from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.records.tensors import TensorInfo

_HALF = torch.finfo(torch.float16)
# A scale this small is stored with only four significant bits.
_SMALLEST_SCALE = 2**-20
# Adding the float below one half and then truncating rounds halves away from zero, exactly.
_ALMOST_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


class BlockGrid(Grid):
    """Blocks of 32 with an fp16 scale, and with `has_offsets` an fp16 minimum."""

    def __init__(self, bits: int, has_offsets: bool) -> None:
        half = 1 << bits - 1
        levels = range(2 * half) if has_offsets else range(-half + (bits == 8), half)
        signed = bits < 8 and not has_offsets
        super().__init__(levels, 32, torch.float16, signed=signed, has_offsets=has_offsets)

    def nearest(self, weight: Tensor) -> Rounded:
        """As ggml's reference rounds: on the exact scales, and with its way of breaking ties."""
        plain, blocks = self.plain_scales(weight), weight.reshape(-1, self.group)
        factors = plain.values.view(-1).reciprocal().nan_to_num_(0, 0, 0)
        lows = None if plain.offsets is None else plain.offsets.view(-1)
        zero, top = -int(self.levels[0]), len(self.levels) - 1
        half, zero = (-_ALMOST_HALF, zero) if top == 254 else (zero + 0.5, 0)
        if rounding.fused(blocks):
            codes = blocks.new_empty(blocks.shape, dtype=torch.uint8)
            limits = np.float32(half), np.int32(zero), np.int32(top)
            rounding.run_kernel(kernels.reference_codes, blocks, codes, factors, lows, *limits)
        else:
            scaled = (blocks if lows is None else blocks - lows[:, None]) * factors[:, None]
            scaled += scaled.sign() * -half if half < 0 else half
            codes = (scaled.int() + zero).clamp_(max=top).to(torch.uint8)
        return Rounded(codes.view(weight.shape), self.store(plain.values, plain.offsets))


class Blocks(Codec):
    group = block = 32
    casts = False

    def __init__(self, bits: int, has_offsets: bool = False) -> None:
        self.name, self.bits, self.has_offsets = f"Q{bits}_{has_offsets:d}", bits, has_offsets
        self.block_bytes = 2 + 2 * has_offsets + 4 * bits

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        return {"weight": TensorInfo((rows, columns // self.block * self.block_bytes), "U8")}

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return BlockGrid(self.bits, self.has_offsets)

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        codes = rounded.codes.view(-1, self.block)
        fields = [part.reshape(-1, 1).view(torch.uint8) for part in rounded.scales.stored.values()]
        if self.bits == 5:
            fields.append(pack_field(codes, 4, 1, 1))
        fields.append(codes - 127 if self.bits == 8 else pack_field(codes, 0, 4, 16))
        return {"weight": torch.cat(fields, 1).view(len(rounded.codes), -1)}


CODECS = {
    codec.name: codec
    for codec in (Blocks(8), Blocks(5, True), Blocks(5), Blocks(4, True), Blocks(4))
}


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


def holds(kind: str, peak: float) -> bool:
    """Whether a tensor whose largest magnitude is `peak` survives as fp16 or as a block type."""
    if codec := CODECS.get(kind):
        steps = abs(BlockGrid(codec.bits, codec.has_offsets).max_level)
        # Loaders multiply scale and code in fp16, and that product may span twice the peak.
        return not peak or _SMALLEST_SCALE * steps <= peak <= 0.49 * _HALF.max
    return not peak or _HALF.smallest_normal <= peak <= _HALF.max
