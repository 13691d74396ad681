"""MLX's affine tensor types: each weight is code x scale + bias."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitkiln.formats.base import Codec
from bitkiln.numerics import rounding
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.numerics.grid import Grid, Rounded, Scales, reciprocal
from bitkiln.numerics.jit import inlined, kernel
from bitkiln.numerics.solver.scale_search import best_scales, round_with_search
from bitkiln.records.tensors import TensorInfo

# The fewer levels there are, the more it pays to clip.
_RATIOS = {2: (0.5, 1.0), 3: (0.7, 1.02), 4: (0.84, 1.04), 5: (0.92, 1.03), 6: (0.96, 1.02)}
_QUICK_RATIOS = {4: (0.93, 0.99), 5: (0.97, 1.0), 6: (0.985, 1.0), 8: (0.997, 1.0)}


class AffineGrid(Grid):
    def __init__(self, bits: int, group: int, dtype: torch.dtype) -> None:
        super().__init__(range(1 << bits), group, dtype, has_offsets=True)
        self.ratios = _RATIOS.get(bits, (0.995, 1.01))
        self.quick_ratios = _QUICK_RATIOS.get(bits, ())

    def nearest(self, weight: Tensor) -> Rounded:
        if self.quick_ratios:
            return round_with_search(weight, self, quick=True)
        return self.round_on(weight, self._anchored(weight))

    def _anchored(self, weight: Tensor) -> Scales:
        """The better of the two scales that keep zero and each group's peak on the grid.

        Below 4 bits, a free search has less squared error but gives a worse model.
        """
        groups, shape = weight.reshape(-1, self.group), (len(weight), -1)
        low, high = (bound.view(shape) for bound in rounding.bounds(groups))
        peaks = torch.where(-low > high, low, high)
        steps = peaks.abs() * reciprocal(high - low) * self.levels[-1]
        scales = [-peaks * reciprocal(whole) for whole in (steps.floor(), steps.ceil())]
        return best_scales(weight, self, [self.store(scale, peaks) for scale in scales])


class Affine(Codec):
    effort = 5

    def __init__(self, bits: int, group: int, dtype: str) -> None:
        self.name, self.bits, self._dtype = f"mlx{bits}", bits, dtype
        self.group = self.block = group

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        scales = TensorInfo((rows, columns // self.group), self._dtype)
        words = TensorInfo((rows, columns * self.bits // 32), "U32")
        return {"weight": words, "scales": scales, "biases": scales}

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return AffineGrid(self.bits, self.group, TORCH_DTYPES[self._dtype])

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        stored, words = rounded.scales.stored, pack_stream(rounded.codes, self.bits)
        return {"weight": words, "scales": stored["scales"], "biases": stored["offsets"]}


def pack_stream(codes: Tensor, bits: int) -> Tensor:
    """Each row as one stream of uint32 words, lowest bits first. Eight codes fill whole bytes."""
    eights = codes.contiguous().view(-1, 8)
    if bits == 8:
        packed = eights
    elif rounding.fused(codes):
        packed = eights.new_empty(len(eights), bits)
        out = packed.view({2: torch.uint16, 4: torch.uint32}.get(bits, torch.uint8))
        _pack(eights.view(-1).view(torch.uint64).numpy(), np.uint64(bits), out.numpy())
    else:
        places = torch.arange(8, device=codes.device) * bits
        packed = (eights.long() << places).sum(1, keepdim=True).view(torch.uint8)[:, :bits]
    return packed.reshape(len(codes), -1).view(torch.uint32)


@inlined
def _closed(x: Any, bits: Any) -> Any:
    """Eight codes without the gaps between neighbours: single ones, then pairs, then fours."""
    singles, pairs = np.uint64(0x00FF00FF00FF00FF), np.uint64(0x0000FFFF0000FFFF)
    x = x & singles | (x >> 8 & singles) << bits
    x = x & pairs | (x >> 16 & pairs) << 2 * bits
    return x & np.uint64(0xFFFFFFFF) | x >> 32 << 4 * bits


@kernel
def _pack(eights: Any, bits: Any, out: Any) -> None:
    """Each row of `out` is one word, or several bytes."""
    if out.shape[1] == 1:
        words = out.reshape(-1)
        for n in range(len(eights)):
            words[n] = _closed(eights[n], bits)
        return
    for n in range(len(eights)):
        x = _closed(eights[n], bits)
        for byte in range(out.shape[1]):
            out[n, byte] = np.uint8(x >> 8 * byte)
