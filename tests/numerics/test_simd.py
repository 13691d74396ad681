import numba
import numpy as np
import pytest
import torch

from bitkiln.numerics.kernels import side_by_side
from bitkiln.numerics.rounding import raw_bits
from bitkiln.numerics.simd import LANES, load, store, where


@numba.njit
def leaky(values, out):
    for row in range(len(values)):
        for column in range(0, values.shape[1], LANES):
            x = load(values, row, column)
            store(out, row, column, where(x > 0, x, 0.5 * x) + 1)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 40])
def test_a_rows_last_vector_stops_at_its_end(width):
    values = np.random.default_rng(width).standard_normal((3, width), np.float32)
    out = np.zeros((4, width), np.float32)
    leaky(values, out)
    assert np.array_equal(out[:3], np.maximum(values, values / 2) + 1)
    assert not out[3].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("height", "first"), [(32, 16), (21, 16), (1, 0)])
def test_rows_become_lanes_and_the_last_one_fills_the_rest(height, first, dtype):
    seeded = torch.Generator().manual_seed(height)
    for width in (3, 8, 21, 64):
        values = torch.randn(height, width, generator=seeded).to(dtype)
        out = np.zeros((width + 1, LANES), np.float32)
        side_by_side(raw_bits(values), first, out)
        rows = np.arange(first, first + LANES).clip(max=height - 1)
        assert np.array_equal(out[:width].T, values.float().numpy()[rows])
        assert not out[width].any()
