"""MLX's affine tensor types: each weight is code x scale + bias."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bitkiln.formats.base import Codec
from bitkiln.formats.mlx import kernels
from bitkiln.numerics import rounding
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.numerics.grid import COARSE_SCALE, Grid, Rounded, Scales
from bitkiln.numerics.rounding import reciprocal
from bitkiln.numerics.solver.scale_search import best_scales, round_with_search
from bitkiln.records.tensors import TensorInfo

# The fewer levels there are, the more it pays to clip.
_RATIOS = {2: (0.5, 1.0), 3: (0.7, 1.02), 4: (0.84, 1.04), 5: (0.92, 1.03), 6: (0.96, 1.02)}


class AffineGrid(Grid):
    def __init__(self, bits: int, group: int, dtype: torch.dtype) -> None:
        super().__init__(range(1 << bits), group, dtype, has_offsets=True)
        self.ratios = _RATIOS.get(bits, (0.995, 1.01))
        if bits >= 4:
            # Two ranges, half a step short at either end. More candidates gain under 2%.
            self.quick_ratios, self.quick_anchors = (1 - 0.5 / (1 << bits),), (0, 1)

    def nearest(self, weight: Tensor) -> Rounded:
        if not self.quick_ratios:
            return self.round_on(weight, self._anchored(weight))
        if not rounding.fused(weight):
            return round_with_search(weight, self, quick=True)
        return self.round_on(weight, self.store(*self.in_one_pass(weight)[1]))

    def in_one_pass(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """On a CPU, from 4 bits up: the packed codes, and scales and offsets [2, rows, groups]."""
        groups, bits = weight.reshape(-1, self.group), len(self.levels).bit_length() - 1
        words = groups.new_empty(len(groups), self.group * bits // 32, dtype=torch.uint32)
        pair = groups.new_empty(2, len(groups), dtype=torch.float32)
        stored = torch.finfo(self.dtype)
        coarse = COARSE_SCALE * (self.dtype == torch.float16)
        numbers = *self.quick_ratios, stored.eps, stored.eps * stored.tiny, coarse
        constants = tuple(map(np.float32, numbers))
        rounding.run_kernel(kernels.round_and_pack, groups, words, *pair, bits, constants)
        return words.view(len(weight), -1), pair.view(2, len(weight), -1)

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
    def __init__(self, bits: int, group: int, dtype: str) -> None:
        self.name, self.bits, self._dtype = f"mlx{bits}", bits, dtype
        self.group = self.block = group
        self.effort = 1 if bits >= 4 else 2

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        scales = TensorInfo((rows, columns // self.group), self._dtype)
        words = TensorInfo((rows, columns * self.bits // 32), "U32")
        return {"weight": words, "scales": scales, "biases": scales}

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return AffineGrid(self.bits, self.group, TORCH_DTYPES[self._dtype])

    def nearest_packed(self, values: Tensor) -> dict[str, Tensor] | None:
        grid = AffineGrid(self.bits, self.group, TORCH_DTYPES[self._dtype])
        if not (grid.quick_ratios and rounding.fused(values)):
            return None
        words, (scales, biases) = grid.in_one_pass(values)
        return {"weight": words, "scales": scales.to(grid.dtype), "biases": biases.to(grid.dtype)}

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
        kernels.pack(eights.view(-1).view(torch.uint64).numpy(), np.uint64(bits), out.numpy())
    else:
        places = torch.arange(8, device=codes.device) * bits
        packed = (eights.long() << places).sum(1, keepdim=True).view(torch.uint8)[:, :bits]
    return packed.reshape(len(codes), -1).view(torch.uint32)
