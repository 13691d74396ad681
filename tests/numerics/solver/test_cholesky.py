import pytest
import torch

from bitkiln.numerics.solver import cholesky


@pytest.fixture(params=[True, False], ids=["in blocks", "whole"])
def factor(request, monkeypatch):
    monkeypatch.setattr(cholesky, "avoids_blas", lambda matrix: request.param)
    monkeypatch.setattr(cholesky, "_BLOCK", 16)
    return cholesky.factor


def gram(size):
    inputs = torch.randn(2 * size, size, generator=torch.Generator().manual_seed(size))
    return inputs.T @ inputs


@pytest.mark.parametrize("size", [1, 16, 17, 70])
def test_the_factor_is_lapacks(factor, size):
    expected = torch.linalg.cholesky(gram(size).double())
    assert torch.allclose(factor(gram(size)).double(), expected, atol=1e-4)


@pytest.mark.parametrize("value", [1e4, torch.nan, torch.inf])
@pytest.mark.parametrize("place", [(1, 0), (39, 2), (39, 38)])
def test_a_matrix_that_has_no_factor_gives_none(factor, value, place):
    matrix = gram(40)
    matrix[place] = matrix[place[::-1]] = value
    assert factor(matrix) is None
