"""Rounding a panel one group at a time, and choosing each group's scale and offset as it comes.

Small groups gain much from a scale that suits their values, but error feedback invalidates scales
chosen beforehand. So each candidate rounds the group with feedback, and the best one stays.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import gpu, rounding
from bitkiln.numerics.feedback.panel import Panel
from bitkiln.numerics.jit import in_slices, summing_kernel, wide_vectors
from bitkiln.numerics.levels import GridSpec, nearest, table_of
from bitkiln.numerics.matmul import add_product
from bitkiln.numerics.rounding import nearest_steps, reciprocal

_TILE = 128


def round_groups(grid: GridSpec, candidates: Tensor, panel: Panel) -> None:
    """For scales in steps, and offsets of at most zero. `candidates` are the grid's."""
    aims, residuals, coupling, scales = panel.aims, panel.residuals, panel.coupling, panel.scales
    assert scales.units is not None and panel.importance is not None
    groups = panel.groups[:, :: grid.group]
    chosen = torch.empty_like(units := scales.units[groups])
    round_one = (
        gpu.round_group if gpu.takes(aims) else _on_cpu if rounding.fused(aims) else _in_torch
    )
    for group, start in enumerate(range(0, aims.shape[1], grid.group)):
        run = slice(start, start + grid.group)
        add_product(aims[:, run], coupling[:, run, :start], residuals[:, :start])
        parts = (p[:, run] for p in (panel.importance, aims, panel.live, residuals, panel.codes))
        round_one(
            grid, candidates, coupling[:, run, run], *parts, units[:, group], chosen[:, group]
        )
    scales.values[groups] = chosen[:, :, 0]
    if scales.offsets is not None:
        scales.offsets[groups] = chosen[:, :, 1]


def _in_torch(grid: GridSpec, candidates: Tensor, coupling: Tensor, *parts: Tensor) -> None:
    """Tensors here are [layers, candidates, outputs], with the group's columns after the layers."""
    importance, aims, live, residuals, codes, units, chosen = parts
    (low, high), (unit, offset_unit) = (aims * live).aminmax(dim=1, keepdim=True), units.split(1, 1)
    (ratios, moves), low, lowest = candidates.T[..., None], low.clamp(max=0), grid.levels[0]
    if grid.has_offsets:
        plain = (high - low) / (grid.levels[-1] - lowest)
    else:
        plain = torch.where(high > -low, high, low) / grid.max_level
    scales = nearest_steps(plain * ratios, unit, grid.steps) * unit
    offsets = nearest_steps(low + plain * (moves - lowest), offset_unit, grid.steps) * offset_unit
    inverses, levels, costs = reciprocal(scales), scales.new_tensor(grid.levels), 0 * scales
    errors = residuals[:, :, None] - offsets[:, None]
    tried = torch.empty_like(errors, dtype=torch.uint8)
    for row in range(grid.group):
        feedback = coupling[:, row, None, :row] @ errors[:, :row].flatten(2)
        aim = aims[:, row, None] - offsets + feedback.view(scales.shape)
        picked = rounding.nearest_codes(aim * inverses * live[:, row, None], grid.levels)
        tried[:, row], values = picked, levels[picked] * scales
        errors[:, row] -= values
        costs += importance[:, row, None, None] * (aim - values).square()
    best, pairs = costs.min(1, keepdim=True).indices[:, None], torch.stack([scales, offsets], 1)
    for out, found in ((residuals, errors), (codes, tried), (chosen, pairs)):
        out.copy_(found.take_along_dim(best, 2)[:, :, 0])


def _on_cpu(grid: GridSpec, candidates: Tensor, coupling: Tensor, *parts: Tensor) -> None:
    limits = grid.levels[0], grid.levels[-1], grid.max_level, grid.steps[0], grid.steps[-1]
    fixed = grid.has_offsets, table_of(grid.levels), np.array(limits, "f"), candidates.numpy()
    width = parts[-1].shape[2]

    def run(arrays: Any, outputs: slice) -> None:
        _kernel(outputs.start, min(outputs.stop, width), fixed, arrays)

    for layer in zip(coupling.contiguous(), parts[0].contiguous(), *parts[1:], strict=True):
        in_slices(width, 8 * _TILE, partial(run, tuple(t.numpy() for t in layer)))


@summing_kernel
def _kernel(first: int, last: int, fixed: Any, arrays: Any) -> None:
    wide_vectors()
    has_offsets, table, limits, candidates = fixed
    coupling, importance, aims, live, residuals, codes, units, chosen = arrays
    lowest, highest, peak_level, fewest, most = limits
    size, zero, one = len(aims), np.float32(0), np.float32(1)
    x = np.zeros((size, _TILE), np.float32)
    base, mask, error = np.zeros_like(x), np.zeros_like(x), np.zeros_like(x)
    aim = np.zeros(_TILE, np.float32)
    low, high, plain = np.zeros_like(aim), np.zeros_like(aim), np.zeros_like(aim)
    unit, offset_unit, factor = np.zeros_like(aim), np.zeros_like(aim), np.zeros_like(aim)
    scale, offset, cost = np.zeros_like(aim), np.zeros_like(aim), np.zeros_like(aim)
    best, best_scale, best_offset = np.zeros_like(aim), np.zeros_like(aim), np.zeros_like(aim)
    numbers = np.zeros_like(aim)
    for start in range(first, last, _TILE):
        count = min(_TILE, last - start)
        span = slice(start, start + count)
        # Loops throughout: assigning slices takes numba many seconds to compile.
        for t in range(count):
            unit[t], offset_unit[t] = units[0, start + t], units[1, start + t]
            # No offset is above zero, so the levels must reach down to it.
            low[t], high[t], best[t] = 0, -np.inf, np.inf
        for i in range(size):
            given, kept, old = aims[i, span], live[i, span], residuals[i, span]
            for t in range(count):
                x[i, t], mask[i, t], base[i, t] = given[t], kept[t], old[t]
            for t in range(_TILE):
                value = x[i, t] * mask[i, t]
                low[t], high[t] = min(low[t], value), max(high[t], value)
        for t in range(_TILE):
            peak = high[t] if high[t] > -low[t] else low[t]
            plain[t] = (high[t] - low[t]) / (highest - lowest) if has_offsets else peak / peak_level
        # A final round repeats the best candidate, to write its codes and residuals.
        for number in range(len(candidates) + 1):
            final = number == len(candidates)
            ratio, moves = candidates[number % len(candidates)]
            for t in range(_TILE):
                steps = np.rint(plain[t] * ratio / unit[t]) if unit[t] != 0 else zero
                tried = min(max(steps, fewest), most) * unit[t]
                ideal = low[t] + plain[t] * (moves - lowest)
                steps = np.rint(ideal / offset_unit[t]) if offset_unit[t] != 0 else zero
                moved = min(max(steps, fewest), most) * offset_unit[t]
                scale[t] = best_scale[t] if final else tried
                offset[t] = best_offset[t] if final else moved
                factor[t] = one / scale[t] if scale[t] != 0 else zero
                cost[t] = 0
            for i in range(size):
                for t in range(_TILE):
                    aim[t] = x[i, t] - offset[t]
                # Adding four rows at a time saves loads and stores of the sum.
                for j in range(0, i - 3, 4):
                    a, b = coupling[i, j], coupling[i, j + 1]
                    c, d = coupling[i, j + 2], coupling[i, j + 3]
                    for t in range(_TILE):
                        pair = a * error[j, t] + b * error[j + 1, t]
                        aim[t] += pair + c * error[j + 2, t] + d * error[j + 3, t]
                for j in range(i - i % 4, i):
                    a = coupling[i, j]
                    for t in range(_TILE):
                        aim[t] += a * error[j, t]
                weigh = importance[i]
                for t in range(_TILE):
                    level, numbers[t] = nearest(aim[t] * factor[t] * mask[i, t], table)
                    value = level * scale[t]
                    cost[t] += weigh * (aim[t] - value) * (aim[t] - value)
                    error[i, t] = base[i, t] - offset[t] - value
                if final:
                    left, found = residuals[i, span], codes[i, span]
                    for t in range(count):
                        left[t], found[t] = error[i, t], np.uint8(np.int32(numbers[t]))
            for t in range(_TILE):
                better = cost[t] < best[t]
                best[t] = cost[t] if better else best[t]
                best_scale[t] = scale[t] if better else best_scale[t]
                best_offset[t] = offset[t] if better else best_offset[t]
        for t in range(count):
            chosen[0, start + t], chosen[1, start + t] = scale[t], offset[t]
