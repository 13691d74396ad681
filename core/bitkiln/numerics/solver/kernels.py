"""The scale search's CPU loops. `scale_search` has the same in torch."""

from typing import Any

import numpy as np

from bitkiln.numerics.jit import inlined, summing_kernel
from bitkiln.numerics.kernels import side_by_side
from bitkiln.numerics.levels import nearest
from bitkiln.numerics.simd import LANES, load, load_run, sqrt, store, store_run, where, zeros

Array = Any
_TINY, _WORST = np.float32(1e-30), np.float32(-np.inf)


@inlined
def _load(groups: Array, first: int, importance: Array, emphasis: Any, x: Array, w: Array) -> None:
    """`importance` is [group size, groups of a row], followed by `LANES` more that repeat those."""
    size, energy = groups.shape[1], zeros()
    side_by_side(groups, first, x)
    for i in range(size if emphasis else 0):
        energy += load_run(x, i) * load_run(x, i)
    # In units of the RMS, so that products of four small weights do not vanish.
    boost, at = emphasis / sqrt(energy / size + _TINY), first % (importance.shape[1] - LANES)
    for i in range(size):
        store_run(w, i, load(importance, i, at) * (1 + abs(load_run(x, i)) * boost))


@summing_kernel
def search_groups(
    groups: Array, fixed: Any, candidates: Array, capped: bool, scales: Array, offsets: Any
) -> None:
    """Replace `scales` and `offsets` [1, groups] by the best refit among the candidates.

    A candidate multiplies the scale, and moves the offset by a number of scales. If `capped`, a
    refit whose offset is above zero is replaced by the refit through zero.
    """
    size, (importance, emphasis, table) = groups.shape[1], fixed
    x, w = np.empty((size, LANES), np.float32), np.empty((size, LANES), np.float32)
    for first in range(0, len(groups), LANES):
        _load(groups, first, importance, emphasis, x, w)
        start, origin, total, mean = load(scales, 0, first), zeros(), zeros(), zeros()
        if offsets is not None:
            origin = load(offsets, 0, first)
            for i in range(size):
                total += load_run(w, i)
                mean += load_run(w, i) * load_run(x, i)
            total = 1 / (total + _TINY)
            mean = mean * total
            for i in range(size):
                store_run(x, i, load_run(x, i) - mean)
        best, scale, offset = zeros() + (_WORST if capped else np.float32(0)), start, origin
        for number in range(len(candidates)):
            tried = start * candidates[number, 0]
            factor = where(abs(tried) > _TINY, 1 / tried, 0)
            shift = (mean - origin - start * candidates[number, 1]) * factor
            along = across = levels = zeros()
            for i in range(size):
                value = load_run(x, i)
                level = nearest(value * factor + shift, table)[0]
                weighed = load_run(w, i) * level
                along += weighed * value
                across += weighed * level
                if offsets is not None:
                    levels += weighed
            # With the least-squares scale, the error falls by along squared over spread.
            spread = across - levels * levels * total
            refit = along / spread
            varied = spread > 1e-5 * across
            gain = where(varied, along * refit, _WORST)
            fitted = where(varied, mean - refit * levels * total, mean)
            if capped:
                above, moment = fitted > 0, along + mean * levels
                refit = where(above, moment / across, refit)
                gain = where(above, moment * refit - mean * mean / total, gain)
                fitted = min(fitted, 0)
            better = gain > best
            best, scale = where(better, gain, best), where(better, refit, scale)
            offset = where(better, fitted, offset)
        store(scales, 0, first, scale)
        if offsets is not None:
            store(offsets, 0, first, offset)


@summing_kernel
def rounding_errors(
    groups: Array, fixed: Any, scales: Array, offsets: Array, errors: Array
) -> None:
    """Each group's weighted error under each of its scales and offsets, [candidates, groups]."""
    size, (importance, emphasis, table) = groups.shape[1], fixed
    x, w = np.empty((size, LANES), np.float32), np.empty((size, LANES), np.float32)
    for first in range(0, len(groups), LANES):
        _load(groups, first, importance, emphasis, x, w)
        for number in range(len(scales)):
            scale, offset = load(scales, number, first), load(offsets, number, first)
            factor, error = where(abs(scale) > _TINY, 1 / scale, 0), zeros()
            for i in range(size):
                value = load_run(x, i) - offset
                value = value - nearest(value * factor, table)[0] * scale
                error += load_run(w, i) * value * value
            store(errors, number, first, error)
