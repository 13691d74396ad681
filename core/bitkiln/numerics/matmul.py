"""The fastest matrix products that the device offers."""

import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from bitkiln.compat.torch import onednn_linear

# Torch's default, MKL, leaves AVX-512 unused on AMD processors, where oneDNN is 1.7 times faster.
_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and platform.machine() in ("x86_64", "AMD64")
    and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")
)
_SMALL = 1 << 24


def avoids_blas(tensor: Tensor) -> bool:
    return _ONEDNN and tensor.device.type == "cpu"


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`."""
    suits = avoids_blas(inputs) and inputs.dtype == weight.dtype == torch.float32
    large = inputs.numel() * len(weight) > _SMALL
    # oneDNN's product has no gradient.
    tracked = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (inputs, weight, bias)
    )
    if suits and large and not tracked and not torch.is_autocast_enabled("cpu"):
        # It reads a weight by rows or by columns, so a transposed one needs no copy.
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
        return onednn_linear(inputs.contiguous(), weight, bias)
    return torch.nn.functional.linear(inputs, weight, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor, sign: int = 1) -> Tensor:
    """Add `sign * left @ right` to `total` in place. They are matrices, or batches of them."""
    if not left.shape[-1]:
        return total
    if total.ndim == 3 and len(total) > 1:
        return total.baddbmm_(left, right, alpha=sign)
    into, left, right = (
        matrix[0] if matrix.ndim == 3 else matrix for matrix in (total, left, right)
    )
    if avoids_blas(total):
        into.add_(linear(left, right.T), alpha=sign)
    else:
        into.addmm_(left, right, alpha=sign)
    return total


def add_lower_product(total: Tensor, rows: Tensor, tile: int, sign: int = 1) -> None:
    """Add `sign * rows @ rows.T` to `total`'s tiles on and below the diagonal."""
    for start in range(0, len(rows), tile):
        stop = start + tile
        add_product(total[start:stop, :stop], rows[start:stop], rows[:stop].T, sign)


def fast_at_bf16(device: torch.device) -> bool:
    """Without instructions for them, bf16 products are about a hundred times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def full_precision() -> Iterator[None]:
    """fp32 products in fp32, whatever the caller has set. TF32 has 10 bits: too few to factor."""
    try:
        before = torch.get_float32_matmul_precision()
    except RuntimeError:
        # It was lowered through torch's newer settings.
        before = "highest"
    backends: Any = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    newer = [backend.fp32_precision for backend in backends]
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
        for backend, precision in zip(backends, newer, strict=True):
            backend.fp32_precision = precision


def bf16_autocast(device: torch.device, enabled: bool) -> AbstractContextManager[object]:
    """Products in bf16. Its noise ruins some models, so enable it only after a check."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)
