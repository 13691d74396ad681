"""CPU loops that round weights at about the speed of copying them.

Weights come as raw bits, one group to a row. Times `widen` they are fp32's bits: bf16 comes as
uint16 with 65,536, and fp32 as uint32 with 1. `rounding` has the same in torch.
"""

from typing import Any

import numpy as np

from bitkiln.numerics.jit import bits_of, float_of, inlined, kernel, wide_vectors
from bitkiln.numerics.levels import nearest
from bitkiln.numerics.simd import LANES, load, load_run, store, store_run, transpose

Array = Any

_IN_ORDER = np.uint64(0xFEDCBA9876543210)


@inlined
def side_by_side(bits: Array, first: int, out: Array) -> None:
    """Lay groups into `out` [group size, 16], one to a lane, so that no sum is across lanes."""
    size, step = bits.shape[1], 16 // bits.itemsize
    for column in range(0, size - step + 1, step):
        transpose(bits, first, column, out)
    for column in range(size - size % step, size):
        for lane in range(LANES):
            raw = bits[min(first + lane, len(bits) - 1), column]
            out[column, lane] = float_of(np.uint32(raw << 32 - 8 * bits.itemsize))


@kernel
def absmax(bits: Array, widen: int, out: Array) -> None:
    # Magnitudes order like their bit patterns, and NaN above all, so none is missed.
    narrow = bits.dtype.type
    mask = narrow(narrow(~0) >> 1)
    for group in range(bits.shape[0]):
        top = narrow(0)
        for i in range(bits.shape[1]):
            top = max(top, narrow(bits[group, i] & mask))
        out[group] = float_of(np.uint32(top * widen))


@kernel
def bounds(bits: Array, widen: int, low: Array, high: Array) -> None:
    # Flipping all bits of a negative float, and the sign of others, makes bits sort as values.
    narrow = bits.dtype.type
    size = narrow(narrow(~0) >> 1)
    for group in range(bits.shape[0]):
        least, most = narrow(~0), narrow(0)
        for i in range(bits.shape[1]):
            raw = bits[group, i]
            rank = narrow(~raw) if raw > size else narrow(raw | ~size)
            least, most = min(least, rank), max(most, rank)
        low[group] = float_of(np.uint32(narrow(least & size if least > size else ~least) * widen))
        high[group] = float_of(np.uint32(narrow(most & size if most > size else ~most) * widen))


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
        if not bits.shape[1] % LANES:
            runs = bits.shape[1] // LANES
            for n in range(group * runs, (group + 1) * runs):
                store_run(out, n, nearest((load_run(bits, n) - offset) * factor, table)[1])
            continue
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
    if table == _IN_ORDER:
        for i in range(out.shape[0]):
            pair = pairs[i]
            out[i] = np.uint8(pair << 4 | pair >> 8 if first_high else pair | pair >> 4)
        return
    first, second = (np.uint64(4), np.uint64(0)) if first_high else (np.uint64(0), np.uint64(4))
    for i in range(out.shape[0]):
        one = (table >> np.uint64((pairs[i] & 15) << 2)) & np.uint64(15)
        two = (table >> np.uint64((pairs[i] >> 8 & 15) << 2)) & np.uint64(15)
        out[i] = np.uint8(one << first | two << second)
