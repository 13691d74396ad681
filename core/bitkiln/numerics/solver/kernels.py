"""The solver's CPU loops. Each has a torch twin beside its caller."""

from typing import Any

import numpy as np

from bitkiln.numerics.jit import inlined, kernel, summing_kernel
from bitkiln.numerics.levels import nearest

Array = Any
_TILE = 256
GROUPS = 128
_TINY = np.float32(1e-30)


@summing_kernel
def search_scales(
    weights: Array, importance: Array, table: Any, ratios: Array, scales: Array
) -> None:
    """Replace each of `scales` [rows, groups] by the best refit among its multiples."""
    size = weights.shape[1] // scales.shape[1]
    for row in range(scales.shape[0]):
        for group in range(scales.shape[1]):
            values = weights[row, group * size : (group + 1) * size]
            weigh = importance[group * size : (group + 1) * size]
            start, best = scales[row, group], np.float32(0)
            for ratio in ratios:
                scale = start * ratio
                factor = np.float32(1) / scale if abs(scale) > 1e-30 else np.float32(0)
                along = across = np.float32(0)
                for i in range(size):
                    level = nearest(values[i] * factor, table)[0]
                    along += weigh[i] * level * values[i]
                    across += weigh[i] * level * level
                # With the least-squares scale, the error falls by along squared over across.
                if across > 0 and along * (along / across) > best:
                    best = along * (along / across)
                    scales[row, group] = along / across


@inlined
def _load(groups: Array, start: int, importance: Array, emphasis: Any, x: Array, w: Array) -> int:
    """Lay groups side by side, so that loops vectorize across them and need no horizontal sum.

    `importance` is [group size, groups of a row], followed by `GROUPS` more that repeat those.
    """
    count, size = min(GROUPS, len(groups) - start), groups.shape[1]
    rows = groups[start : start + count]
    floor = np.zeros(GROUPS, np.float32)
    for i in range(size):
        column = x[i]
        for t in range(count):
            column[t] = rows[t, i]
        for t in range(GROUPS):
            floor[t] += column[t] * column[t]
    # In units of the RMS, so that products of four small weights do not vanish.
    for t in range(GROUPS):
        floor[t] = emphasis / np.sqrt(floor[t] / np.float32(size) + _TINY)
    for i in range(size):
        column, weigh, out = x[i], importance[i, start % (importance.shape[1] - GROUPS) :], w[i]
        for t in range(GROUPS):
            out[t] = weigh[t] * (np.float32(1) + abs(column[t]) * floor[t])
    return count


@summing_kernel
def search_groups(
    groups: Array,
    importance: Array,
    emphasis: Any,
    table: Any,
    candidates: Array,
    scales: Array,
    offsets: Any,
) -> None:
    """As `search_scales`, one group to a row, for scales of either sign and for offsets.

    A candidate multiplies the scale, and moves the offset by a number of scales.
    """
    x, w = np.zeros((2, groups.shape[1], GROUPS), np.float32)
    total, mean, start, origin = np.zeros((4, GROUPS), np.float32)
    best, scale, offset, factor, shift = np.zeros((5, GROUPS), np.float32)
    along, across = np.zeros(GROUPS, np.float32), np.zeros(GROUPS, np.float32)
    levels = np.zeros(GROUPS, np.float32)
    for first in range(0, len(groups), GROUPS):
        count = _load(groups, first, importance, emphasis, x, w)
        for t in range(count):
            start[t], best[t], total[t], mean[t] = scales[first + t], 0, 0, 0
        if offsets is not None:
            for t in range(count):
                origin[t] = offsets[first + t]
            for i in range(len(x)):
                for t in range(GROUPS):
                    total[t] += w[i, t]
                    mean[t] += w[i, t] * x[i, t]
            for t in range(GROUPS):
                total[t] = np.float32(1) / (total[t] + _TINY)
                mean[t] *= total[t]
            for i in range(len(x)):
                for t in range(GROUPS):
                    x[i, t] -= mean[t]
        for t in range(GROUPS):
            scale[t], offset[t] = start[t], origin[t]
        for ratio, steps in candidates:
            for t in range(GROUPS):
                tried = start[t] * ratio
                factor[t] = np.float32(1) / tried if abs(tried) > _TINY else np.float32(0)
                shift[t] = (mean[t] - origin[t] - start[t] * steps) * factor[t]
                along[t] = across[t] = levels[t] = 0
            # Two rows at a time halve the loads and stores of the sums.
            for i in range(0, len(x), 2):
                x0, x1, w0, w1 = x[i], x[i + 1], w[i], w[i + 1]
                for t in range(GROUPS):
                    one = nearest(x0[t] * factor[t] + shift[t], table)[0]
                    two = nearest(x1[t] * factor[t] + shift[t], table)[0]
                    along[t] += w0[t] * one * x0[t] + w1[t] * two * x1[t]
                    across[t] += w0[t] * one * one + w1[t] * two * two
                    if offsets is not None:
                        levels[t] += w0[t] * one + w1[t] * two
            for t in range(GROUPS):
                spread = across[t] - levels[t] * levels[t] * total[t]
                refit = along[t] / spread
                better = (spread > np.float32(1e-5) * across[t]) & (along[t] * refit > best[t])
                best[t] = along[t] * refit if better else best[t]
                scale[t] = refit if better else scale[t]
                offset[t] = mean[t] - refit * levels[t] * total[t] if better else offset[t]
        for t in range(count):
            scales[first + t] = scale[t]
            if offsets is not None:
                offsets[first + t] = offset[t]


@summing_kernel
def rounding_errors(
    groups: Array,
    importance: Array,
    emphasis: Any,
    table: Any,
    scales: Array,
    offsets: Array,
    errors: Array,
) -> None:
    """Each group's weighted error under each of its scales and offsets, [groups, candidates]."""
    x, w = np.zeros((2, groups.shape[1], GROUPS), np.float32)
    scale, offset, factor = np.zeros((3, GROUPS), np.float32)
    error = np.zeros(GROUPS, np.float32)
    for first in range(0, len(groups), GROUPS):
        count = _load(groups, first, importance, emphasis, x, w)
        for candidate in range(scales.shape[1]):
            for t in range(count):
                scale[t], offset[t] = scales[first + t, candidate], offsets[first + t, candidate]
            for t in range(GROUPS):
                factor[t] = np.float32(1) / scale[t] if abs(scale[t]) > _TINY else np.float32(0)
                error[t] = 0
            for i in range(len(x)):
                for t in range(GROUPS):
                    value = x[i, t] - offset[t]
                    value -= nearest(value * factor[t], table)[0] * scale[t]
                    error[t] += w[i, t] * value * value
            for t in range(count):
                errors[first + t, candidate] = error[t]


@kernel
def round_in_turn(
    first: int,
    last: int,
    aims: Array,
    coupling: Array,
    scales: Array,
    factors: Array,
    table: Any,
    shortfalls: Array,
    codes: Array,
) -> None:
    """`Solution.round_in_turn` for the outputs from `first` to `last`, a tile at a time."""
    for start in range(first, last, _TILE):
        stop = min(start + _TILE, last)
        for row in range(len(aims)):
            aim = aims[row, start:stop]
            for earlier in range(row):
                share, owed = coupling[row, earlier], shortfalls[earlier, start:stop]
                for i in range(len(aim)):
                    aim[i] += share * owed[i]
            scale, factor = scales[row, start:stop], factors[row, start:stop]
            short, code = shortfalls[row, start:stop], codes[row, start:stop]
            for i in range(len(aim)):
                level, number = nearest(aim[i] * factor[i], table)
                short[i] -= level * scale[i]
                code[i] = np.uint8(np.int32(number))
