"""Rounding groups of weights: by fused kernels on a CPU, and in plain torch on any device.

Every function takes weights as [groups, group size].
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import kernels
from bitkiln.numerics.jit import Kernel, in_slices

_CHUNK = 1 << 23


def fused(tensor: Tensor) -> bool:
    """Whether the CPU kernels do the work for this tensor."""
    return tensor.device.type == "cpu"


def midpoints(levels: Sequence[float]) -> tuple[np.float32, ...]:
    # In fp32, as bitsandbytes has them: a last-bit difference would flip codes.
    return tuple(
        (np.float32(low) + np.float32(high)) / np.float32(2) for low, high in pairwise(levels)
    )


def absmax(groups: Tensor) -> Tensor:
    if fused(groups):
        return _run(kernels.absmax, groups, groups.new_empty(len(groups), dtype=torch.float32))
    return groups.abs().amax(1).float()


def table_codes(groups: Tensor, factors: Tensor, levels: Sequence[float]) -> Tensor:
    """Indices of the nearest of 16 ascending levels, for weights times their group's factor."""
    if fused(groups):
        return _codes(kernels.table_codes, groups, factors, midpoints(levels))
    bounds = factors.new_tensor(midpoints(levels))
    return torch.bucketize(groups * factors[:, None], bounds, out_int32=True).to(torch.uint8)


def integer_codes(groups: Tensor, factors: Tensor, bits: int) -> Tensor:
    """Signed integers of `bits` bits, offset to start at zero."""
    half = 1 << (bits - 1)
    if fused(groups):
        return _codes(kernels.integer_codes, groups, factors, np.float32(half))
    return (groups * factors[:, None]).round_().clamp_(-half, half - 1).add_(half).to(torch.uint8)


def e4m3_codes(groups: Tensor, factors: Tensor) -> Tensor:
    if fused(groups):
        return _codes(kernels.e4m3_codes, groups, factors)
    scaled = (groups * factors[:, None]).clamp_(-448, 448)
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8)


def pack_nibbles(codes: Tensor, stored: Sequence[int], *, first_high: bool) -> Tensor:
    """Two 4-bit codes to a byte, flat. Code `n` is written as `stored[n]`."""
    flat = codes.reshape(-1)
    if not fused(codes):
        first, second = flat.new_tensor(stored)[flat.int()].view(-1, 2).unbind(1)
        return first << 4 | second if first_high else second << 4 | first
    out = flat.new_empty(len(flat) // 2)
    table = np.uint64(sum(nibble << 4 * code for code, nibble in enumerate(stored)))
    kernels.pack_nibbles(flat.view(torch.uint16).numpy(), table, first_high, out.numpy())
    return out


def _codes(kernel: Kernel, groups: Tensor, factors: Tensor, *constants: Any) -> Tensor:
    out = groups.new_empty(groups.shape, dtype=torch.uint8)
    return _run(kernel, groups, out, factors.contiguous(), *constants)


def _run(kernel: Kernel, groups: Tensor, out: Tensor, *arguments: Any) -> Tensor:
    def run(rows: slice) -> None:
        piece = groups[rows].contiguous()
        if piece.dtype == torch.bfloat16:
            bits, widen = piece.view(torch.uint16), 1 << 16
        else:
            bits, widen = piece.float().view(torch.uint32), 1
        rest = [item[rows].numpy() if isinstance(item, Tensor) else item for item in arguments]
        kernel(bits.numpy(), np.uint32(widen), out[rows].numpy(), *rest)

    in_slices(len(groups), max(_CHUNK // groups.shape[1], 1), run)
    return out
