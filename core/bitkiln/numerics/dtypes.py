"""Torch dtypes by their safetensors names, and casts that lose no value silently."""

import math
from collections.abc import Generator, Iterable

import torch

from bitkiln.numerics import rounding
from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import TO_RECIPE

_MANY = 1 << 16
TORCH_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def checked_cast(tensor: torch.Tensor, dtype: str, key: str) -> torch.Tensor:
    """`tensor` as `dtype`. Refuses NaN, infinity and values that `dtype` cannot hold."""
    return next(checked_chunks([tensor], tensor.numel(), dtype, key))


def checked_chunks(
    chunks: Iterable[torch.Tensor], count: int, dtype: str | None, key: str
) -> Generator[torch.Tensor, None, float]:
    """`checked_cast` for a tensor of `count` values in chunks. Returns the largest magnitude.

    If `dtype` is None, the chunks are only checked.
    """
    peak = 0.0
    for chunk in chunks:
        count -= chunk.numel()
        target = TORCH_DTYPES[dtype] if dtype else chunk.dtype
        if chunk.is_floating_point() and chunk.element_size() > 1 and chunk.numel():
            peak = max(peak, finite_peak(chunk, key))
        if peak and target != chunk.dtype:
            _check_range(peak, DTYPE_NAMES[target], key, whole=not count)
        yield chunk.to(target)
    return peak


def _check_range(peak: float, dtype: str, key: str, whole: bool) -> None:
    """Only a `whole` tensor may not underflow. Some rows may, such as untrained tokens'."""
    stored = torch.tensor(peak, dtype=torch.float64, device="cpu").to(TORCH_DTYPES[dtype]).item()
    name, advice = TO_RECIPE.get(dtype, dtype), Use("dtype", ("bf16", "fp32"))
    if not math.isfinite(stored):
        raise BitkilnError(f"{key} holds {peak:.3g}, which is too large for {name}. ", advice, ".")
    if whole and not stored:
        raise BitkilnError(
            f"{key} reaches only {peak:.3g}, so all of it would be zero in {name}. ", advice, "."
        )


def finite_peak(values: torch.Tensor, key: str) -> float:
    """The largest magnitude."""
    suits = values.dtype == torch.bfloat16 and values.is_contiguous() and rounding.fused(values)
    large = suits and values.numel() > _MANY
    # The kernel avoids torch's cast to fp32. NaN and infinity fall through to the error below.
    if large and math.isfinite(peak := rounding.peak(values)):
        return peak
    bounds = torch.stack(torch.aminmax(values))
    low, high = bounds.tolist()
    if not math.isfinite(high - low):
        require_finite(bounds, key)
    return float(max(-low, high))


def require_finite(values: torch.Tensor, key: str) -> torch.Tensor:
    if not values.isfinite().all():
        found = "NaN" if values.isnan().any() else "infinite"
        raise BitkilnError(
            f"{key} holds {found} values, so the source is damaged. "
            "Use an earlier checkpoint or revision."
        )
    return values
