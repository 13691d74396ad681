"""CPU loops for MLX's types. Weights come as raw bits, as in `numerics.kernels`."""

from typing import Any

import numpy as np

from bitkiln.numerics.jit import inlined, kernel, summing_kernel
from bitkiln.numerics.kernels import side_by_side
from bitkiln.numerics.simd import LANES, load_run, rint, store, where, zeros

_TINY = np.float32(1e-30)


@summing_kernel
def fit_ends(bits: Any, widen: int, scales: Any, offsets: Any, top: Any, ratio: Any) -> None:
    """`AffineGrid`'s quick search. Its two grids reach every value, so none is clipped."""
    size = bits.shape[1]
    x = np.empty((size, LANES), np.float32)
    for first in range(0, len(bits), LANES):
        side_by_side(bits, first, x)
        low, high, mean = load_run(x, 0), load_run(x, 0), zeros()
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
        store(scales.reshape(1, -1), 0, first, scale)
        store(offsets.reshape(1, -1), 0, first, offset)


@inlined
def _closed(x: Any, bits: Any) -> Any:
    """Eight codes without the gaps between neighbours: single ones, then pairs, then fours."""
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
            words[n] = _closed(eights[n], bits)
        return
    for n in range(len(eights)):
        x = _closed(eights[n], bits)
        for byte in range(out.shape[1]):
            out[n, byte] = np.uint8(x >> 8 * byte)
