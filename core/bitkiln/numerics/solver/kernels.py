"""The solver's CPU loops. Each has a torch twin beside its caller."""

from typing import Any

import numpy as np

from bitkiln.numerics.jit import kernel, summing_kernel
from bitkiln.numerics.levels import nearest

Array = Any
_TILE = 256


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


@summing_kernel
def search_scales_and_offsets(
    weights: Array, importance: Array, table: Any, candidates: Array, scales: Array, offsets: Array
) -> None:
    """As `search_scales`. A candidate multiplies the scale, and moves the offset by some steps."""
    size = weights.shape[1] // scales.shape[1]
    for row in range(scales.shape[0]):
        for group in range(scales.shape[1]):
            values = weights[row, group * size : (group + 1) * size]
            weigh = importance[group * size : (group + 1) * size]
            start, origin, best = scales[row, group], offsets[row, group], np.float32(0)
            total = mean = np.float32(0)
            for i in range(size):
                total += weigh[i]
                mean += weigh[i] * values[i]
            mean /= total
            for ratio, steps in candidates if start > 1e-30 else candidates[:0]:
                factor, offset = np.float32(1) / (start * ratio), origin + start * steps
                along = across = levels = np.float32(0)
                for i in range(size):
                    level = nearest((values[i] - offset) * factor, table)[0]
                    along += weigh[i] * level * (values[i] - mean)
                    across += weigh[i] * level * level
                    levels += weigh[i] * level
                spread = across - levels * levels / total
                if spread > np.float32(1e-5) * across and along * (along / spread) > best:
                    best = along * (along / spread)
                    scales[row, group] = along / spread
                    offsets[row, group] = mean - along / spread * levels / total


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
