"""compressed-tensors' tensor types. The library's own packers take longer than a whole job."""

from collections.abc import Callable

import torch
from torch import Tensor

from bitkiln.formats.base import Codec
from bitkiln.formats.reading.bits import E2M1
from bitkiln.numerics import rounding
from bitkiln.numerics.grid import Grid, Rounded, Scales, cast_scales
from bitkiln.numerics.rounding import reciprocal
from bitkiln.records.tensors import TensorInfo

_E4M3_MAX = 448.0
# Sign and magnitude, from the lowest level to the highest.
_E2M1_NIBBLES = (*range(15, 7, -1), *range(8))
_E4M3_BYTES = (*range(254, 128, -1), *range(127))


class ScaledGrid(Grid):
    """Scales are stored one by one, in the model's dtype."""

    def store(self, scales: Tensor, offsets: Tensor | None = None) -> Scales:
        # Loaders divide by scales, so none may be zero.
        stored = cast_scales(scales.clamp(min=1e-30), self.dtype)
        return Scales(stored.float(), {"weight_scale": stored})


class IntegerGrid(ScaledGrid):
    def __init__(self, bits: int, group: int, dtype: torch.dtype) -> None:
        half = 1 << (bits - 1)
        super().__init__(range(-half, half), group, dtype)
        self.max_level = half - 0.5
        self.ratios = (0.72, 1.1) if bits == 4 else (0.97, 1.05)


class Fp8Grid(ScaledGrid):
    """For plain rounding. Its codes are fp8's own bytes, whose values do not ascend."""

    def __init__(self, group: int, dtype: torch.dtype) -> None:
        levels = torch.arange(256, device="cpu").byte().view(torch.float8_e4m3fn).float()
        super().__init__(levels.tolist(), group, dtype)
        self.max_level = _E4M3_MAX

    def round_on(self, weight: Tensor, scales: Scales, importance: Tensor | None = None) -> Rounded:
        factors = reciprocal(scales.values).reshape(-1)
        codes = rounding.e4m3_codes(weight.reshape(-1, self.group), factors)
        return Rounded(codes.view(weight.shape), scales)


class AscendingFp8Grid(ScaledGrid):
    """The same values in ascending order, as the solver needs them."""

    ratios = (1.0, 1.1)

    def __init__(self, group: int, dtype: torch.dtype) -> None:
        stored = torch.tensor(_E4M3_BYTES, dtype=torch.uint8, device="cpu")
        super().__init__(stored.view(torch.float8_e4m3fn).float().tolist(), group, dtype)


class Nvfp4Grid(Grid):
    """Each scale is an fp8 number, divided by one global scale that a fused layer shares."""

    # Putting the largest weight on 4 and not on 6 skips the widest gap, and is often better.
    ratios = (0.85, 1.6)

    def __init__(self, peak: float) -> None:
        # compressed-tensors unpacks this format to bf16 whatever the model's dtype.
        super().__init__((*(-size for size in reversed(E2M1)), *E2M1), 16, torch.bfloat16)
        self._global = _E4M3_MAX * self.max_level / peak if peak > 1e-30 else 1.0

    def store(self, scales: Tensor, offsets: Tensor | None = None) -> Scales:
        shared = scales.new_tensor([self._global])
        stored = (scales * shared).clamp(2.0**-9, _E4M3_MAX).to(torch.float8_e4m3fn)
        return Scales(
            stored.float() / shared, {"weight_scale": stored, "weight_global_scale": shared}
        )


class Integer(Codec):
    def __init__(self, bits: int, group: int, dtype: str) -> None:
        self.name, self.group, self._bits, self._dtype = f"int{bits}", group, bits, dtype

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        return {
            "weight_packed": TensorInfo((rows, columns * self._bits // 32), "I32"),
            "weight_scale": TensorInfo((rows, columns // self.group), self._dtype),
            "weight_shape": TensorInfo((2,), "I64"),
        }

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return IntegerGrid(self._bits, self.group, values.dtype)

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        codes = rounded.codes
        shape = codes.new_tensor(codes.shape, dtype=torch.int64)
        if self._bits == 4:
            codes = rounding.pack_nibbles(codes, range(16), first_high=False).view(len(codes), -1)
        packed = codes.view(torch.int32)
        return {"weight_packed": packed, "weight_shape": shape, **rounded.scales.stored}


class Fp8(Codec):
    name = "fp8"

    def __init__(self, dtype: str, solved: bool = False) -> None:
        self._dtype, self._solved = dtype, solved

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        return {
            "weight": TensorInfo((rows, columns), "F8_E4M3"),
            "weight_scale": TensorInfo((rows, 1), self._dtype),
        }

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return (AscendingFp8Grid if self._solved else Fp8Grid)(values.shape[1], values.dtype)

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        codes = rounded.codes
        codes = codes.new_tensor(_E4M3_BYTES)[codes.int()] if self._solved else codes
        return {"weight": codes.view(torch.float8_e4m3fn), **rounded.scales.stored}


class Nvfp4(Codec):
    name, group = "nvfp4", 16

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        return {
            "weight_packed": TensorInfo((rows, columns // 2), "U8"),
            "weight_scale": TensorInfo((rows, columns // self.group), "F8_E4M3"),
            "weight_global_scale": TensorInfo((1,), "F32"),
        }

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return Nvfp4Grid(peak())

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        packed = rounding.pack_nibbles(rounded.codes, _E2M1_NIBBLES, first_high=False)
        return {"weight_packed": packed.view(len(rounded.codes), -1), **rounded.scales.stored}
