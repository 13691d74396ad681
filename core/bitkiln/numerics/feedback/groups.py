"""Choosing a two-level grid's scale and offset for a group when its turn comes.

Small groups gain much from a scale that happens to suit their values. Feedback moves those values,
so a scale chosen beforehand has lost that luck. Here each candidate rounds the group as it then
stands, feedback included, and the best one stays.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import rounding
from bitkiln.numerics.grid import reciprocal
from bitkiln.numerics.jit import in_slices, summing_kernel, wide_vectors
from bitkiln.numerics.levels import nearest, table_of
from bitkiln.numerics.solver import gpu
from bitkiln.numerics.two_level import TwoLevelGrid

_TILE = 128


class Turn(NamedTuple):
    """One group of each layer. Its first dimension is the layers, and its last the outputs."""

    aims: Tensor
    live: Tensor
    """False where a weight must stay zero."""
    shortfalls: Tensor
    """The values to fall short of, and afterwards by how much."""
    codes: Tensor
    units: Tensor
    """[layers, 2, outputs]: of the scale and of the offset, which is zero if there is none."""
    chosen: Tensor
    """Like `units`: the scale and the offset."""


def round_group(
    grid: TwoLevelGrid, candidates: Tensor, coupling: Tensor, importance: Tensor, turn: Turn
) -> None:
    """Fill `turn`. A candidate multiplies the plain scale, and moves the offset by some scales."""
    if gpu.takes(turn.aims):
        gpu.round_group(grid, candidates, coupling, importance, turn)
        return
    if not rounding.fused(turn.aims):
        _round_in_torch(grid, candidates, coupling, importance, turn)
        return
    limits = (grid.levels[0], grid.levels[-1], grid.max_level, grid.steps[0], grid.steps[-1])
    fixed = table_of(grid.levels), np.array(limits, np.float32), candidates.numpy()
    for layer in zip(coupling.contiguous(), importance.contiguous(), *turn, strict=True):
        arrays = [tensor.numpy() for tensor in layer]
        in_slices(turn.aims.shape[2], 8 * _TILE, partial(_run, grid.has_offsets, *fixed, *arrays))


def _run(*arguments: Any) -> None:
    *given, outputs = arguments
    _round(outputs.start, min(outputs.stop, given[-1].shape[1]), *given)


@summing_kernel
def _round(
    first: int,
    last: int,
    has_offsets: bool,
    table: Any,
    limits: Any,
    candidates: Any,
    coupling: Any,
    importance: Any,
    aims: Any,
    live: Any,
    shortfalls: Any,
    codes: Any,
    units: Any,
    chosen: Any,
) -> None:
    wide_vectors()
    lowest, highest, peak_level, fewest, most = limits
    size, zero, one = len(aims), np.float32(0), np.float32(1)
    x = np.zeros((size, _TILE), np.float32)
    base, mask, short = np.zeros_like(x), np.zeros_like(x), np.zeros_like(x)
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
            given, kept, old = aims[i, span], live[i, span], shortfalls[i, span]
            for t in range(count):
                x[i, t], mask[i, t], base[i, t] = given[t], kept[t], old[t]
            for t in range(_TILE):
                value = x[i, t] * mask[i, t]
                low[t], high[t] = min(low[t], value), max(high[t], value)
        for t in range(_TILE):
            peak = high[t] if high[t] > -low[t] else low[t]
            plain[t] = (high[t] - low[t]) / (highest - lowest) if has_offsets else peak / peak_level
        # The last round is the best candidate's again, to leave its codes and shortfalls.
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
                # Four rows at a time spare loads and stores of the sum.
                for j in range(0, i - 3, 4):
                    a, b = coupling[i, j], coupling[i, j + 1]
                    c, d = coupling[i, j + 2], coupling[i, j + 3]
                    for t in range(_TILE):
                        pair = a * short[j, t] + b * short[j + 1, t]
                        aim[t] += pair + c * short[j + 2, t] + d * short[j + 3, t]
                for j in range(i - i % 4, i):
                    a = coupling[i, j]
                    for t in range(_TILE):
                        aim[t] += a * short[j, t]
                weigh = importance[i]
                for t in range(_TILE):
                    level, numbers[t] = nearest(aim[t] * factor[t] * mask[i, t], table)
                    value = level * scale[t]
                    cost[t] += weigh * (aim[t] - value) * (aim[t] - value)
                    short[i, t] = base[i, t] - offset[t] - value
                if final:
                    left, found = shortfalls[i, span], codes[i, span]
                    for t in range(count):
                        left[t], found[t] = short[i, t], np.uint8(np.int32(numbers[t]))
            for t in range(_TILE):
                better = cost[t] < best[t]
                best[t] = cost[t] if better else best[t]
                best_scale[t] = scale[t] if better else best_scale[t]
                best_offset[t] = offset[t] if better else best_offset[t]
        for t in range(count):
            chosen[0, start + t], chosen[1, start + t] = scale[t], offset[t]


def _round_in_torch(
    grid: TwoLevelGrid, candidates: Tensor, coupling: Tensor, importance: Tensor, turn: Turn
) -> None:
    """Tensors here are [layers, candidates, outputs], with the group's rows after the layers."""
    plain = grid.plain_scales((turn.aims * turn.live).mT.flatten(0, 1))
    shape, (unit, offset_unit) = turn.aims[:, :1].shape, turn.units.split(1, 1)
    ratios, moves = candidates.T[..., None]
    scales = grid.nearest_steps(plain.values.view(shape) * ratios, unit) * unit
    offsets = torch.zeros_like(scales)
    if plain.offsets is not None:
        ideal = plain.offsets.view(shape) + plain.values.view(shape) * moves
        offsets = grid.nearest_steps(ideal, offset_unit) * offset_unit
    factors, levels = reciprocal(scales), scales.new_tensor(grid.levels)
    shortfalls, costs = turn.shortfalls[:, :, None] - offsets[:, None], torch.zeros_like(scales)
    codes = torch.empty_like(shortfalls, dtype=torch.uint8)
    for row in range(grid.group):
        owed = coupling[:, row, None, :row] @ shortfalls[:, :row].flatten(2)
        aim = turn.aims[:, row, None] - offsets + owed.view(scales.shape)
        picked = rounding.nearest_codes(aim * factors * turn.live[:, row, None], grid.levels)
        codes[:, row], values = picked, levels[picked] * scales
        shortfalls[:, row] -= values
        costs += importance[:, row, None, None] * (aim - values).square()
    best = costs.min(1, keepdim=True).indices[:, None]
    tried = shortfalls, codes, torch.stack([scales, offsets], 1)
    for out, found in zip((turn.shortfalls, turn.codes, turn.chosen), tried, strict=True):
        out.copy_(found.take_along_dim(best, 2)[:, :, 0])
