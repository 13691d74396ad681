"""Finding the nearest of a grid's levels inside a CPU kernel.

A kernel takes the levels as a `table`, and numba compiles it once for each kind of table.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from bitkiln.numerics.jit import inlined
from bitkiln.numerics.simd import floats, rint, where

_CODES = tuple(np.float32(code) for code in range(16))


class GridSpec(NamedTuple):
    """A grid's numbers, for kernels. `Grid` describes them."""

    levels: tuple[float, ...]
    group: int
    signed: bool
    has_offsets: bool
    caps_offsets: bool
    max_level: float
    steps: range


class Integers(NamedTuple):
    """Consecutive integers, found by rounding."""

    low: np.float32
    high: np.float32


class Sixteen(NamedTuple):
    """Up to 16 levels, which a vectorized binary search finds."""

    levels: Any
    midpoints: Any


class Many(NamedTuple):
    """Any other levels, found by a scalar search."""

    levels: Any
    midpoints: Any


@cache
def table_of(levels: tuple[float, ...]) -> Integers | Sixteen | Many:
    if not 2 <= len(levels) <= 256 or not all(low <= high for low, high in pairwise(levels)):
        raise ValueError("a grid needs 2 to 256 ascending levels")
    values = [np.float32(level) for level in levels]
    if levels[0].is_integer() and all(high - low == 1 for low, high in pairwise(levels)):
        return Integers(values[0], values[-1])
    if (spare := 16 - len(levels)) < 0:
        return Many(np.array(values), np.array(midpoints(levels)))
    return Sixteen(
        (*values, *values[-1:] * spare), (*midpoints(levels), *[np.float32("inf")] * spare)
    )


def midpoints(levels: Sequence[float]) -> tuple[np.float32, ...]:
    # In fp32, as bitsandbytes has them: a last-bit difference would flip codes.
    return tuple(
        (np.float32(low) + np.float32(high)) / np.float32(2) for low, high in pairwise(levels)
    )


def nearest(x: Any, table: Any) -> Any:
    """In a kernel, the level nearest to a number or a vector, and its code, both as fp32."""
    raise NotImplementedError


@overload(nearest, jit_options={"forceinline": True})  # type: ignore[untyped-decorator]
def _nearest(x: Any, table: Any) -> Callable[..., Any]:
    def integers(x: Any, table: Any) -> Any:
        level = min(max(rint(x), table.low), table.high)
        return level, level - table.low

    def sixteen(x: Any, table: Any) -> Any:
        return _search(x, table.midpoints, table.levels)

    def many(x: Any, table: Any) -> Any:
        code = np.searchsorted(table.midpoints, x)
        return table.levels[code], np.float32(code)

    def many_by_lane(x: Any, table: Any) -> Any:
        level = where(x > table.midpoints[0], table.levels[1], table.levels[0])
        code = where(x > table.midpoints[0], _CODES[1], _CODES[0])
        for number in range(2, len(table.levels)):
            above = x > table.midpoints[number - 1]
            level = where(above, table.levels[number], level)
            code = where(above, np.float32(number), code)
        return level, code

    others = many_by_lane if x == floats else many
    return {Integers: integers, Sixteen: sixteen, Many: others}[table.instance_class]


@inlined
def _of_four(a: Any, b: Any, v0: Any, v1: Any, v2: Any, v3: Any) -> Any:
    return where(a, where(b, v3, v2), where(b, v1, v0))


@inlined
def _of_eight(a: Any, b: Any, c: Any, v: Any) -> Any:
    return where(a, _of_four(b, c, v[4], v[5], v[6], v[7]), _of_four(b, c, v[0], v[1], v[2], v[3]))


@inlined
def _search(x: Any, m: Any, levels: Any) -> Any:
    """Each comparison gives one bit of the code. Indexing by those would not vectorize."""
    a = x > m[7]
    b = x > where(a, m[11], m[3])
    c = x > _of_four(a, b, m[1], m[5], m[9], m[13])
    d = x > _of_eight(a, b, c, (m[0], m[2], m[4], m[6], m[8], m[10], m[12], m[14]))
    code = where(a, _CODES[8], _CODES[0]) + where(b, _CODES[4], _CODES[0])
    code += where(c, _CODES[2], _CODES[0]) + where(d, _CODES[1], _CODES[0])
    return where(a, _of_eight(b, c, d, levels[8:]), _of_eight(b, c, d, levels[:8])), code
