"""Torch dtypes by their safetensors names, and casts that lose no value silently."""

import math

import torch

from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import TO_RECIPE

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
    target = TORCH_DTYPES[dtype]
    if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
        largest = finite_peak(tensor, key)
        stored = torch.tensor(largest, dtype=torch.float64, device="cpu").to(target).item()
        if not math.isfinite(stored):
            raise BitkilnError(
                f"{key} holds {largest:.3g}, which is too large for "
                f"{TO_RECIPE.get(dtype, dtype)}. ",
                Use("dtype", ("bf16", "fp32")),
                ".",
            )
        if largest and not stored:
            raise BitkilnError(
                f"{key} reaches only {largest:.3g}, so all of it would be zero in "
                f"{TO_RECIPE.get(dtype, dtype)}. ",
                Use("dtype", ("bf16", "fp32")),
                ".",
            )
    return tensor.to(target)


def finite_peak(values: torch.Tensor, key: str) -> float:
    """The largest magnitude."""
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
