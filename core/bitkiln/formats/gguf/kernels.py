"""CPU loops for ggml's blocks of 32 weights. Weights come as raw bits, as in `kernels`."""

from typing import Any

import numpy as np

from bitkiln.numerics.jit import float_of, kernel

Array = Any

_MAGNITUDE = np.int32(0x7FFFFFFF)
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)
_LOW_BITS = np.uint64(0x0101010101010101)
# Multiplying by this gathers the lowest bit of each of eight bytes in the highest byte.
_GATHER = np.uint64(0x0102040810204080)


@kernel
def bounds(bits: Array, shift: int, low: Array, high: Array) -> None:
    # With the magnitude of negative values flipped, floats order like signed integers.
    for block in range(bits.shape[0]):
        least, most = _MAGNITUDE, np.int32(~_MAGNITUDE)
        for i in range(bits.shape[1]):
            raw = np.int32(bits[block, i] << (shift & 31))
            rank = np.int32(raw ^ ((raw >> 31) & _MAGNITUDE))
            least, most = min(least, rank), max(most, rank)
        low[block] = float_of(np.uint32(least ^ ((least >> 31) & _MAGNITUDE)))
        high[block] = float_of(np.uint32(most ^ ((most >> 31) & _MAGNITUDE)))


@kernel
def signed_peaks(bits: Array, shift: int, low: Array, high: Array, out: Array) -> None:
    """The value of the largest magnitude. Of two that differ only in sign, the first."""
    for block in range(bits.shape[0]):
        out[block] = high[block] if high[block] > -low[block] else low[block]
        if high[block] == -low[block]:
            for i in range(bits.shape[1]):
                value = float_of(np.uint32(bits[block, i] << shift))
                if abs(value) == high[block]:
                    out[block] = value
                    break


@kernel
def codes(
    bits: Array, shift: int, lows: Array, factors: Array, offset: Any, top: Any, out: Array
) -> None:
    """`offset` is added before truncating; a negative one is taken away from zero."""
    for block in range(bits.shape[0]):
        low, factor = lows[block], factors[block]
        for i in range(bits.shape[1]):
            value = (float_of(np.uint32(bits[block, i] << (shift & 31))) - low) * factor
            added = np.copysign(offset, value) if offset < 0 else offset
            out[block, i] = np.uint8(np.int32(min(value + added, top)))
        if np.isinf(factor):
            out[block] = 0


@kernel
def pack(words: Array, fifth_bits: bool, out: Array) -> None:
    """`words` is the codes viewed as uint64. They fill the end of each row of `out`, uint16."""
    start = out.shape[1] - 8
    for block in range(words.shape[0]):
        for half in range(2):
            first, second = words[block, half], words[block, half + 2]
            nibbles = first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << np.uint64(4)
            for i in range(4):
                out[block, start + 4 * half + i] = np.uint16(nibbles >> np.uint64(16 * i))
        if fifth_bits:
            for half in range(2):
                first = (words[block, 2 * half] >> np.uint64(4) & _LOW_BITS) * _GATHER
                second = (words[block, 2 * half + 1] >> np.uint64(4) & _LOW_BITS) * _GATHER
                joined = first >> np.uint64(56) | second >> np.uint64(56) << np.uint64(8)
                out[block, start - 2 + half] = np.uint16(joined)
