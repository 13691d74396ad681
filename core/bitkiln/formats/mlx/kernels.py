"""CPU loops for MLX's types. Weights come as raw bits, as in `numerics.kernels`."""

from typing import Any

import numpy as np

from bitkiln.numerics.grid import HALF_STEP, ROUND_UP
from bitkiln.numerics.jit import inlined, kernel, summing_part
from bitkiln.numerics.kernels import side_by_side
from bitkiln.numerics.simd import (
    LANES,
    binade,
    load_run,
    rint,
    store,
    store_run,
    where,
    with_code,
    zeros,
)

_TINY = np.float32(1e-30)
_HALF_STEP, _ROUND_UP = np.float32(HALF_STEP), np.float32(ROUND_UP)
_NO_INVERSE = np.float32(2.0**-128)


@kernel
def round_and_pack(
    weights: Any, widen: int, words: Any, scales: Any, offsets: Any, bits: int, constants: Any
) -> None:
    """`AffineGrid.nearest` and packing in one pass, from 4 bits up.

    Scales and offsets are rounded to a dtype with that `eps`, whose smallest step is `least`.
    Scales below `coarse` are rounded up, as in `cast_scales`.
    """
    ratio, eps, least, coarse = constants
    size, count, top = weights.shape[1], words.shape[1], np.float32((1 << bits) - 1)
    x, out = np.empty((size, LANES), np.float32), np.empty((count, LANES), np.float32)
    by_lane, scales, offsets = out.view(np.uint32), scales.reshape(1, -1), offsets.reshape(1, -1)
    for first in range(0, len(weights), LANES):
        side_by_side(weights, first, x)
        scale, offset = _fit_ends(x, top, ratio)
        scale = where((scale > 0) & (coarse > scale), max(scale + _ROUND_UP, _HALF_STEP), scale)
        scale, offset = _round_to_dtype(scale, eps, least), _round_to_dtype(offset, eps, least)
        store(scales, 0, first, scale)
        store(offsets, 0, first, offset)
        factor, word, used, full = where(scale > _NO_INVERSE, 1 / scale, 0), zeros(), 0, 0
        for i in range(size):
            code = rint(min(max((load_run(x, i) - offset) * factor, 0), top))
            word, used = with_code(word, code, used, 0), used + bits
            if used >= 32:
                store_run(out, full, word)
                used, full = used - 32, full + 1
                word = with_code(zeros(), code, 0, bits - used)
        for lane in range(min(LANES, len(weights) - first)):
            for n in range(count):
                words[first + lane, n] = by_lane[n, lane]


@inlined
def _round_to_dtype(x: Any, eps: Any, least: Any) -> Any:
    step = max(binade(x) * eps, least)
    return rint(x / step) * step


@summing_part
def _fit_ends(x: Any, top: Any, ratio: Any) -> Any:
    """The better least-squares refit of two candidates. Neither clips a value."""
    size, low, high, mean = len(x), load_run(x, 0), load_run(x, 0), zeros()
    for i in range(size):
        value = load_run(x, i)
        low, high, mean = min(value, low), max(value, high), mean + value
    best, scale, offset, mean = zeros(), (high - low) / top, low, mean / size
    factor = where(scale > _TINY, 1 / (scale * ratio), 0)
    for shift in ((mean - low) * factor, (mean - high) * factor + top):
        along = across = levels = zeros()
        for i in range(size):
            value = load_run(x, i) - mean
            level = rint(value * factor + shift)
            along += level * value
            across += level * level
            levels += level
        spread = across - levels * levels / size
        refit = along / spread
        better = (spread > 1e-5 * across) & (along * refit > best)
        best, scale = where(better, along * refit, best), where(better, refit, scale)
        offset = where(better, mean - refit * levels / size, offset)
    return scale, offset


@inlined
def _pack_eight(x: Any, bits: Any) -> Any:
    """Pack eight one-byte codes tightly, by joining single ones, then pairs, then fours."""
    singles, pairs = np.uint64(0x00FF00FF00FF00FF), np.uint64(0x0000FFFF0000FFFF)
    x = x & singles | (x >> 8 & singles) << bits
    x = x & pairs | (x >> 16 & pairs) << 2 * bits
    return x & np.uint64(0xFFFFFFFF) | x >> 32 << 4 * bits


@kernel
def pack(eights: Any, bits: Any, out: Any) -> None:
    """Each row of `out` is one word, or several bytes."""
    if out.shape[1] == 1:
        words = out.reshape(-1)
        for n in range(len(eights)):
            words[n] = _pack_eight(eights[n], bits)
        return
    for n in range(len(eights)):
        x = _pack_eight(eights[n], bits)
        for byte in range(out.shape[1]):
            out[n, byte] = np.uint8(x >> 8 * byte)
