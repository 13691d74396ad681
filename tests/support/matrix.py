"""Which cases of a matrix run by default."""

from itertools import product

import pytest


def diagonal(rows, columns):
    """Every pair. Each row and each column is in a default case, and the others are slow."""
    count = max(len(rows), len(columns))
    usual = {(n % len(rows), n % len(columns)) for n in range(count)}
    return [
        pytest.param(row, column, marks=[pytest.mark.slow] * ((r, c) not in usual))
        for (r, row), (c, column) in product(enumerate(rows), enumerate(columns))
    ]
