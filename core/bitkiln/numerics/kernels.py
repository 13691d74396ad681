"""CPU loops that round weights at about the speed of copying them.

Weights come as raw bits, one group to a row. Times `widen` they are fp32's bits: bf16 comes as
uint16 with 65,536, and fp32 as uint32 with 1. `rounding` holds the torch twin of each.
"""

from typing import Any

import numpy as np

from bitkiln.numerics.jit import bits_of, float_of, inlined, kernel, summing_kernel

Array = Any

_CODES = tuple(np.float32(code) for code in range(16))


@inlined
def _of_four(x: Any, m0: Any, m1: Any, m2: Any, v0: Any, v1: Any, v2: Any, v3: Any) -> Any:
    low, high = v1 if x > m0 else v0, v3 if x > m2 else v2
    return high if x > m1 else low


@inlined
def _pick(x: Any, m: Any, v: Any) -> Any:
    """`v[n]`, where n of the 15 midpoints `m` lie below x. A loop over m would not vectorize."""
    a = _of_four(x, m[0], m[1], m[2], v[0], v[1], v[2], v[3])
    b = _of_four(x, m[4], m[5], m[6], v[4], v[5], v[6], v[7])
    c = _of_four(x, m[8], m[9], m[10], v[8], v[9], v[10], v[11])
    d = _of_four(x, m[12], m[13], m[14], v[12], v[13], v[14], v[15])
    return _of_four(x, m[3], m[7], m[11], a, b, c, d)


@kernel
def absmax(bits: Array, widen: int, out: Array) -> None:
    # Magnitudes order like their bit patterns, and NaN above all, so none is missed.
    for group in range(bits.shape[0]):
        top = np.uint32(0)
        for i in range(bits.shape[1]):
            top = max(top, np.uint32(np.uint32(bits[group, i] * widen) & np.uint32(0x7FFFFFFF)))
        out[group] = float_of(top)


@kernel
def table_codes(bits: Array, widen: int, out: Array, factors: Array, midpoints: Any) -> None:
    for group in range(bits.shape[0]):
        factor = factors[group]
        for i in range(bits.shape[1]):
            value = float_of(np.uint32(bits[group, i] * widen)) * factor
            out[group, i] = np.uint8(np.int32(_pick(value, midpoints, _CODES)))


@kernel
def integer_codes(bits: Array, widen: int, out: Array, factors: Array, half: Any) -> None:
    for group in range(bits.shape[0]):
        factor = factors[group]
        for i in range(bits.shape[1]):
            value = np.rint(float_of(np.uint32(bits[group, i] * widen)) * factor)
            out[group, i] = np.uint8(np.int32(min(max(value, -half), half - np.float32(1)) + half))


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
    first, second = (np.uint64(4), np.uint64(0)) if first_high else (np.uint64(0), np.uint64(4))
    for i in range(out.shape[0]):
        one = (table >> np.uint64((pairs[i] & 15) << 2)) & np.uint64(15)
        two = (table >> np.uint64((pairs[i] >> 8 & 15) << 2)) & np.uint64(15)
        out[i] = np.uint8(one << first | two << second)


@summing_kernel
def search_scales(
    weights: Array, importance: Array, levels: Any, midpoints: Any, ratios: Array, scales: Array
) -> None:
    """Replace each of `scales` [rows, groups] by the best refit among its multiples."""
    size = weights.shape[1] // scales.shape[1]
    for row in range(scales.shape[0]):
        for group in range(scales.shape[1]):
            values = weights[row, group * size : (group + 1) * size]
            weigh = importance[group * size : (group + 1) * size]
            start, best = scales[row, group], np.float32(0)
            for ratio in ratios:
                factor = np.float32(1) / max(start * ratio, np.float32(1e-30))
                along = across = np.float32(0)
                for i in range(size):
                    level = _pick(values[i] * factor, midpoints, levels)
                    along += weigh[i] * level * values[i]
                    across += weigh[i] * level * level
                # With the least-squares scale, the error falls by along squared over across.
                if across > 0 and along * (along / across) > best:
                    best = along * (along / across)
                    scales[row, group] = along / across


@kernel
def round_in_turn(
    first: int,
    last: int,
    aims: Array,
    coupling: Array,
    scales: Array,
    factors: Array,
    levels: Any,
    midpoints: Any,
    shortfalls: Array,
    codes: Array,
) -> None:
    """`solver._State.round_in_turn` for the outputs from `first` to `last`, a tile at a time."""
    for start in range(first, last, 256):
        stop = min(start + 256, last)
        for row in range(len(aims)):
            aim = aims[row, start:stop]
            for earlier in range(row):
                share, owed = coupling[row, earlier], shortfalls[earlier, start:stop]
                for i in range(len(aim)):
                    aim[i] += share * owed[i]
            scale, factor = scales[row, start:stop], factors[row, start:stop]
            short, code = shortfalls[row, start:stop], codes[row, start:stop]
            for i in range(len(aim)):
                scaled = aim[i] * factor[i]
                short[i] -= _pick(scaled, midpoints, levels) * scale[i]
                code[i] = np.uint8(np.int32(_pick(scaled, midpoints, _CODES)))
