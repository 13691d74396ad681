"""CPU loops for ggml's blocks. Weights come as raw bits, as in `numerics.kernels`."""

from typing import Any

import numpy as np

from bitkiln.numerics.jit import float_of, kernel

Array = Any

_LOW_BITS = np.uint64(0x0101010101010101)
# Multiplying by this gathers the lowest bit of each of eight bytes in the highest byte.
_GATHER = np.uint64(0x0102040810204080)


@kernel
def reference_codes(
    bits: Array, widen: int, out: Array, factors: Array, lows: Any, half: Any, zero: int, top: int
) -> None:
    """`half` is added before truncating; a negative one is added away from zero."""
    for block in range(bits.shape[0]):
        factor, low = factors[block], np.float32(0) if lows is None else lows[block]
        for i in range(bits.shape[1]):
            value = (float_of(np.uint32(bits[block, i] * widen)) - low) * factor
            added = np.copysign(half, value) if half < 0 else half
            code: Any = np.int32(np.int32(value + added) + zero)
            out[block, i] = np.uint8(min(code, top))


@kernel
def pack_field(words: Array, shift: Any, width: Any, out: Array) -> None:
    """Eight codes to a word. Each row of `out` joins as many runs of `words` as fill a byte."""
    mask = _LOW_BITS * ((np.uint64(1) << width) - np.uint64(1))
    for row in range(out.shape[0]):
        for word in range(out.shape[1]):
            joined = np.uint64(0)
            for run in range(words.shape[1]):
                joined |= (words[row, run, word] >> shift & mask) << width * np.uint64(run)
            out[row, word] = joined


@kernel
def pack_bit(words: Array, shift: Any, out: Array) -> None:
    """One bit of each of a word's eight codes, as a byte."""
    for i in range(len(out)):
        out[i] = np.uint8((words[i] >> shift & _LOW_BITS) * _GATHER >> np.uint64(56))
