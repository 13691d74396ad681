"""CPU loops that round weights at about the speed of copying them.

Weights come as raw bits, one group to a row. Times `widen` they are fp32's bits: bf16 comes as
uint16 with 65,536, and fp32 as uint32 with 1. `rounding` holds the torch twin of each.
"""

from typing import Any

import numpy as np

from bitkiln.numerics.jit import bits_of, float_of, kernel, wide_vectors
from bitkiln.numerics.levels import nearest
from bitkiln.numerics.simd import LANES, load, store

Array = Any

_MAGNITUDE = np.int32(0x7FFFFFFF)


@kernel
def absmax(bits: Array, widen: int, out: Array) -> None:
    # Magnitudes order like their bit patterns, and NaN above all, so none is missed.
    for group in range(bits.shape[0]):
        top = np.uint32(0)
        for i in range(bits.shape[1]):
            top = max(top, np.uint32(np.uint32(bits[group, i] * widen) & np.uint32(0x7FFFFFFF)))
        out[group] = float_of(top)


@kernel
def bounds(bits: Array, widen: int, low: Array, high: Array) -> None:
    # With the magnitude of negative values flipped, floats order like signed integers.
    for group in range(bits.shape[0]):
        least, most = _MAGNITUDE, np.int32(~_MAGNITUDE)
        for i in range(bits.shape[1]):
            raw = np.int32(bits[group, i] * widen)
            rank = np.int32(raw ^ ((raw >> 31) & _MAGNITUDE))
            least, most = min(least, rank), max(most, rank)
        low[group] = float_of(np.uint32(least ^ ((least >> 31) & _MAGNITUDE)))
        high[group] = float_of(np.uint32(most ^ ((most >> 31) & _MAGNITUDE)))


@kernel
def signed_peaks(bits: Array, widen: int, out: Array, low: Array, high: Array) -> None:
    for group in range(bits.shape[0]):
        out[group] = high[group] if high[group] > -low[group] else low[group]
        if high[group] == -low[group]:
            for i in range(bits.shape[1]):
                value = float_of(np.uint32(bits[group, i] * widen))
                if abs(value) == high[group]:
                    out[group] = value
                    break


@kernel
def codes(bits: Array, widen: int, out: Array, factors: Array, offsets: Any, table: Any) -> None:
    for group in range(bits.shape[0]):
        factor, offset = factors[group], np.float32(0) if offsets is None else offsets[group]
        for i in range(0, bits.shape[1], LANES):
            store(out, group, i, nearest((load(bits, group, i) - offset) * factor, table)[1])


@kernel
def e4m3_codes(bits: Array, widen: int, out: Array, factors: Array) -> None:
    for group in range(bits.shape[0]):
        factor = factors[group]
        for i in range(bits.shape[1]):
            value = float_of(np.uint32(bits[group, i] * widen)) * factor
            size = min(abs(value), np.float32(448))
            raw = bits_of(size)
            # Round the mantissa to three bits, ties to even, and move the exponent's bias to 7.
            normal = np.uint32(np.uint32(raw + 0x7FFFF + ((raw >> 20) & 1)) >> 20) - np.uint32(960)
            small = np.uint32(np.int32(np.rint(size * np.float32(512))))
            code = small if size < np.float32(2**-6) else np.uint32(normal)
            out[group, i] = np.uint8(code | ((bits_of(value) >> 24) & 0x80))


@kernel
def pack_nibbles(pairs: Array, table: Any, first_high: bool, out: Array) -> None:
    """`pairs` is the codes viewed as uint16; `table` holds 16 stored nibbles, lowest first."""
    wide_vectors()
    first, second = (np.uint64(4), np.uint64(0)) if first_high else (np.uint64(0), np.uint64(4))
    for i in range(out.shape[0]):
        one = (table >> np.uint64((pairs[i] & 15) << 2)) & np.uint64(15)
        two = (table >> np.uint64((pairs[i] >> 8 & 15) << 2)) & np.uint64(15)
        out[i] = np.uint8(one << first | two << second)
