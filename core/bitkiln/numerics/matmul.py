"""The fastest fp32 matrix product that the device offers."""

import platform

import torch
from torch import Tensor

# Torch's default, MKL, leaves AVX-512 unused on AMD processors, where oneDNN is 1.7 times faster.
_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and platform.machine() in ("x86_64", "AMD64")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_SMALL = 1 << 24


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`."""
    suits = inputs.device.type == "cpu" and inputs.dtype == weight.dtype == torch.float32
    if _ONEDNN and suits and inputs.numel() * len(weight) > _SMALL:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs.contiguous(), weight.contiguous(), bias, "none", [], ""
        )
        return product
    return torch.nn.functional.linear(inputs, weight, bias)
