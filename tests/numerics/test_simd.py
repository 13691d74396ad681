import numba
import numpy as np
import pytest

from bitkiln.numerics.simd import LANES, load, store, transpose, where


@numba.njit
def leaky(values, out):
    for row in range(len(values)):
        for column in range(0, values.shape[1], LANES):
            x = load(values, row, column)
            store(out, row, column, where(x > 0, x, 0.5 * x) + 1)


@numba.njit
def transposed(values, first, out):
    for column in range(0, values.shape[1], LANES):
        transpose(values, first, column, out)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 40])
def test_a_rows_last_vector_stops_at_its_end(width):
    values = np.random.default_rng(width).standard_normal((3, width), np.float32)
    out = np.zeros((4, width), np.float32)
    leaky(values, out)
    assert np.array_equal(out[:3], np.maximum(values, values / 2) + 1)
    assert not out[3].any()


@pytest.mark.parametrize(("height", "first"), [(32, 16), (21, 16), (1, 0)])
def test_rows_become_lanes_and_the_last_one_fills_the_rest(height, first):
    values = np.arange(height * 20, dtype=np.float32).reshape(height, 20)
    out = np.empty((32, LANES), np.float32)
    transposed(values, first, out)
    assert np.array_equal(out[:20].T, values[np.arange(first, first + LANES).clip(max=height - 1)])
    assert not out[20:].any()
