"""Cholesky factors, about as fast as the device's matrix products."""

import math

import torch
from torch import Tensor

from bitkiln.numerics.matmul import add_lower_product, avoids_blas

_BLOCK = 512


def factor(matrix: Tensor) -> Tensor | None:
    """L with L Lᵀ = `matrix`, which it overwrites. None unless that is positive definite."""
    if not avoids_blas(matrix):
        return _by_lapack(matrix)
    # LAPACK has half the speed here, so it gets only the blocks on the diagonal.
    for start in range(0, len(matrix), _BLOCK):
        own, later = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        if (corner := _by_lapack(matrix[own, own].clone())) is None:
            return None
        matrix[own, own], matrix[own, later] = corner, 0
        below = torch.linalg.solve_triangular(corner, matrix[later, own].T, upper=False).T
        matrix[later, own] = below = below.contiguous()
        add_lower_product(matrix[later, later], below, _BLOCK, -1)
    return matrix


def _by_lapack(matrix: Tensor) -> Tensor | None:
    # It is symmetric, and LAPACK factors a column-major matrix without a copy.
    lower, failed = matrix.T, torch.empty((), dtype=torch.int32, device=matrix.device)
    torch.linalg.cholesky_ex(lower, out=(lower, failed))
    return lower if not failed and math.isfinite(lower.diagonal().sum()) else None
