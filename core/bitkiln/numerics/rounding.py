"""Rounding groups of weights: by fused kernels on a CPU, and in plain torch on any device.

Weights come as [groups, group size].
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import kernels
from bitkiln.numerics.jit import Kernel, in_slices
from bitkiln.numerics.levels import Integers, midpoints, table_of

_CHUNK = 1 << 23


def fused(tensor: Tensor) -> bool:
    """Whether the CPU kernels do the work for this tensor."""
    return tensor.device.type == "cpu"


def absmax(groups: Tensor) -> Tensor:
    if fused(groups):
        return run_kernel(kernels.absmax, groups, _floats(groups))
    return groups.abs().amax(1).float()


def peak(values: Tensor) -> float:
    """The largest magnitude of all, on a CPU."""
    bits, found = raw_bits(values).reshape(1, -1), np.empty(1, np.float32)
    kernels.absmax(bits, _widening(bits), found)
    return float(found[0])


def bounds(groups: Tensor) -> tuple[Tensor, Tensor]:
    if fused(groups):
        return run_kernel(kernels.bounds, groups, _floats(groups), high := _floats(groups)), high
    return groups.amin(1).float(), groups.amax(1).float()


def signed_peaks(groups: Tensor) -> Tensor:
    """The value of the largest magnitude, with its sign. The first one wins a tie."""
    if fused(groups):
        return run_kernel(kernels.signed_peaks, groups, _floats(groups), *bounds(groups))
    return groups.gather(1, groups.abs().argmax(1, keepdim=True))[:, 0].float()


def codes(
    groups: Tensor, factors: Tensor, levels: tuple[float, ...], offsets: Tensor | None = None
) -> Tensor:
    """Indices of the levels nearest to (weight - offset) x factor."""
    if fused(groups):
        return _codes(kernels.codes, groups, factors, offsets, table_of(levels))
    shifted = groups if offsets is None else groups - offsets[:, None]
    return nearest_codes(shifted * factors[:, None], levels).to(torch.uint8)


def nearest_codes(values: Tensor, levels: tuple[float, ...]) -> Tensor:
    if isinstance(table_of(levels), Integers):
        return values.round().clamp_(levels[0], levels[-1]).sub_(levels[0]).int()
    return torch.bucketize(values, values.new_tensor(midpoints(levels)), out_int32=True)


def nearest_steps(values: Tensor, unit: Tensor, steps: range) -> Tensor:
    found = values * reciprocal(unit)
    if steps.step == 1:
        return found.round_().clamp_(steps[0], steps[-1])
    counts = ((found - steps[0]) / steps.step).round_().clamp_(0, len(steps) - 1)
    return counts * steps.step + steps[0]


def reciprocal(scales: Tensor) -> Tensor:
    """Zero for a zero scale, so that an empty group rounds to zeros and not to NaN."""
    return scales.reciprocal().nan_to_num_(0, 0, 0)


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


def _floats(groups: Tensor) -> Tensor:
    return groups.new_empty(len(groups), dtype=torch.float32)


def _codes(kernel: Kernel, groups: Tensor, *arguments: Any) -> Tensor:
    return run_kernel(kernel, groups, groups.new_empty(groups.shape, dtype=torch.uint8), *arguments)


def raw_bits(values: Tensor) -> Any:
    """As kernels read them: bf16 as uint16, and any other as fp32's uint32."""
    if values.dtype == torch.bfloat16:
        return values.contiguous().view(torch.uint16).numpy()
    return values.contiguous().float().view(torch.uint32).numpy()


def _widening(bits: Any) -> Any:
    return np.uint32(1 << 32 - 8 * bits.itemsize)


def run_kernel(kernel: Kernel, groups: Tensor, out: Tensor, *arguments: Any) -> Tensor:
    """Fill `out` on several threads. Tensors among `arguments` have one row for each group."""

    def run(rows: slice) -> None:
        bits = raw_bits(groups[rows])
        rest = [item[rows].numpy() if isinstance(item, Tensor) else item for item in arguments]
        kernel(bits, _widening(bits), out[rows].numpy(), *rest)

    in_slices(len(groups), max(_CHUNK // groups.shape[1], 1), run)
    return out
