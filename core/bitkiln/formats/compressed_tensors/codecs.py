"""The values that compressed-tensors can store."""

import torch
from torch import Tensor

from bitkiln.numerics import rounding
from bitkiln.numerics.grid import Grid, Scales

_E4M3_MAX = 448.0
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class ScaledGrid(Grid):
    """Scales are stored one by one, in the model's dtype."""

    def __init__(self, group: int, dtype: torch.dtype) -> None:
        self.group = group
        self.dtype = dtype

    def store(self, scales: Tensor) -> Scales:
        # Loaders divide by scales, so none may be zero: the floor is the least that fp16 holds.
        floor = 2.0**-24 if self.dtype == torch.float16 else 1e-30
        stored = scales.clamp(min=floor).to(self.dtype)
        return Scales(stored.float(), {"weight_scale": stored})


class IntegerGrid(ScaledGrid):
    ratios = (0.72, 1.1)

    def __init__(self, bits: int, group: int, dtype: torch.dtype) -> None:
        super().__init__(group, dtype)
        half = 1 << (bits - 1)
        self.bits = bits
        self.levels = tuple(float(level) for level in range(-half, half))
        self.reach = half - 0.5

    def codes(self, groups: Tensor, factors: Tensor) -> Tensor:
        return rounding.integer_codes(groups, factors, self.bits)


class Fp8Grid(ScaledGrid):
    reach = _E4M3_MAX
    levels = tuple(
        torch.arange(256, device="cpu").byte().view(torch.float8_e4m3fn).float().tolist()
    )

    def codes(self, groups: Tensor, factors: Tensor) -> Tensor:
        return rounding.e4m3_codes(groups, factors)


class Nvfp4Grid(Grid):
    """Each scale is an fp8 number, divided by one global scale that a fused layer shares."""

    levels = (*(-size for size in reversed(_E2M1)), *_E2M1)
    group = 16
    reach = _E2M1[-1]
    # Putting the largest weight on 4 and not on 6 skips the widest gap, and is often better.
    ratios = (0.85, 1.6)
    # compressed-tensors unpacks this format to bf16 whatever the model's dtype.
    dtype = torch.bfloat16

    def __init__(self, peak: float) -> None:
        self._global = _E4M3_MAX * self.reach / peak if peak > 1e-30 else 1.0

    def store(self, scales: Tensor) -> Scales:
        shared = scales.new_tensor([self._global])
        stored = (scales * shared).clamp(2.0**-9, _E4M3_MAX).to(torch.float8_e4m3fn)
        return Scales(
            stored.float() / shared, {"weight_scale": stored, "weight_global_scale": shared}
        )
