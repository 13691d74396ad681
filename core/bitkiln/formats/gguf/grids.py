"""The values that ggml's types can store, and how llama.cpp's plain rounding picks them."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from bitkiln.formats.gguf import kernels
from bitkiln.numerics import rounding
from bitkiln.numerics.grid import Grid, Rounded, Scales, store_as
from bitkiln.numerics.rounding import reciprocal
from bitkiln.numerics.solver.scale_search import round_with_search
from bitkiln.numerics.two_level import TwoLevelGrid

NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Adding the float below one half and then truncating rounds halves away from zero, exactly.
_ALMOST_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))
# By the number of levels: the fewer there are, the more it pays to clip.
_RATIOS = {4: (0.6, 1.05), 8: (0.75, 1.12), 16: (0.84, 1.12), 32: (0.92, 1.1), 64: (0.97, 1.1)}


class _HalfScales(Grid):
    def store(self, scales: Tensor, offsets: Tensor | None = None) -> Scales:
        return store_as(torch.float16, scales, offsets)


class BlockGrid(_HalfScales):
    """Blocks of 32 with an fp16 scale, and with `has_offsets` an fp16 minimum."""

    def __init__(self, bits: int, has_offsets: bool) -> None:
        half = 1 << bits - 1
        levels = range(2 * half) if has_offsets else range(-half + (bits == 8), half)
        signed = bits < 8 and not has_offsets
        super().__init__(levels, 32, torch.float32, signed=signed, has_offsets=has_offsets)
        self.ratios = _RATIOS.get(len(self.levels), (0.99, 1.05))

    def nearest(self, weight: Tensor) -> Rounded:
        """As ggml's reference rounds: on the exact scales, and with its way of breaking ties."""
        plain, blocks = self.plain_scales(weight), weight.reshape(-1, self.group)
        factors = reciprocal(plain.values.view(-1))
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


class _Searched(Grid):
    """llama.cpp searches these types' scales, counting large weights more than small ones."""

    emphasis = 1.0

    def nearest(self, weight: Tensor) -> Rounded:
        return round_with_search(weight, self, quick=True)


class NonLinearGrid(_Searched, _HalfScales):
    def __init__(self) -> None:
        super().__init__(NON_LINEAR, 32, torch.float32, signed=True)


class KGrid(_Searched, TwoLevelGrid):
    """Blocks of 256. Those with unsigned steps have a minimum for each group."""

    def __init__(self, levels: Iterable[float], group: int, steps: range) -> None:
        super().__init__(levels, group, 256, steps, has_offsets=steps[0] == 0)
        self.ratios = _RATIOS[len(self.levels)]
