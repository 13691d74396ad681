"""Codes and scales that keep a layer's output close to the original's. It knows no format.

With H the inputs' Gram matrix, it minimises tr((W - Q) H (W - Q)ᵀ) over the grid's values Q:

1. Refit W toward the original's output, which cancels earlier layers' error (as QEP and GPTAQ do).
2. Search each group's scale, and round the scales to what the file stores.
3. Round column by column, feeding each column's error to those still to come (GPTQ).
4. In turn, refit the scales to the codes and revisit every code.

Inside, matrices are [inputs, outputs], so that one column of the weight is one contiguous row.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import kernels, rounding
from bitkiln.numerics.grid import Grid, Rounded, Scales, reciprocal
from bitkiln.numerics.jit import in_slices
from bitkiln.numerics.matmul import linear
from bitkiln.numerics.solver.problem import Problem, UnusableStatistics, pose
from bitkiln.numerics.solver.scale_search import search_scales
from bitkiln.numerics.solver.statistics import Statistics

_SWEEPS = 2
_PANEL = 128


def solve(weights: Sequence[Tensor], grids: Sequence[Grid], seen: Statistics) -> list[Rounded]:
    """For fp32 weights that share their input. Uses up `seen`. Exact zeros stay zeros."""
    original = torch.cat(list(weights))
    problem = pose(original, seen)
    target, hessian, order = problem.target, problem.hessian, problem.order
    pruned = (original == 0).T.contiguous()
    del original
    importance = torch.empty_like(problem.lower[0])
    importance[order] = problem.lower.diagonal() ** 2
    sizes = [len(weight) for weight in weights]
    searched = target.masked_fill(pruned, 0).T.split(sizes)
    scales = [
        grid.store(search_scales(piece.contiguous(), importance, grid))
        for grid, piece in zip(grids, searched, strict=True)
    ]
    del searched
    state = _State(grids[0], scales, pruned)
    _round_with_feedback(state, problem)
    del problem
    for _ in range(_SWEEPS):
        gradient = linear(hessian, (target - state.values()).T)
        ideal = _refit_scales(state, gradient, hessian).T.split(sizes)
        scales = [grid.store(piece.contiguous()) for grid, piece in zip(grids, ideal, strict=True)]
        state.rescale(scales)
        del gradient
        _revisit_codes(state, target, hessian, order)
    if not all(scale.values.isfinite().all() for scale in scales):
        raise UnusableStatistics
    codes = state.codes.T.split(sizes)
    return [Rounded(c.contiguous(), scale) for c, scale in zip(codes, scales, strict=True)]


class _State:
    """The current codes and scales of all the weights, side by side."""

    def __init__(self, grid: Grid, scales: Sequence[Scales], pruned: Tensor) -> None:
        self.group = grid.group
        self.codes = torch.zeros_like(pruned, dtype=torch.uint8)
        self.rescale(scales)
        self.levels = self.scales.new_tensor(grid.levels)
        self._levels = tuple(np.float32(level) for level in grid.levels)
        self._midpoints = rounding.midpoints(grid.levels)
        self._pruned = pruned

    def rescale(self, scales: Sequence[Scales]) -> None:
        self.scales = torch.cat([scale.values for scale in scales]).T.contiguous()
        self._factors = reciprocal(self.scales)

    def round_in_turn(
        self, columns: Tensor, aims: Tensor, base: Tensor, coupling: Tensor
    ) -> Tensor:
        """Round `columns` one after another, and give how far each falls short of `base`.

        A column's aim first moves by `coupling` times the shortfalls of those before it.
        """
        groups = columns // self.group
        scales, factors = self.scales[groups], self._factors[groups] * ~self._pruned[columns]
        shortfalls, codes = base.clone(), torch.empty_like(base, dtype=torch.uint8)
        if rounding.fused(base):
            given = [tensor.contiguous().numpy() for tensor in (aims, coupling, scales, factors)]
            rest = (*given, self._levels, self._midpoints, shortfalls.numpy(), codes.numpy())
            size = base.shape[1]
            in_slices(
                size, 1024, lambda s: kernels.round_in_turn(s.start, min(s.stop, size), *rest)
            )
        else:
            bounds = base.new_tensor(self._midpoints)
            for row in range(len(base)):
                aim = aims[row] + coupling[row, :row] @ shortfalls[:row]
                codes[row] = picked = torch.bucketize(aim * factors[row], bounds)
                shortfalls[row] -= self.levels[picked] * scales[row]
        self.codes[columns] = codes
        return shortfalls

    def unscaled(self, columns: slice | Tensor) -> Tensor:
        codes = self.codes[columns]
        return self.levels.index_select(0, codes.int().view(-1)).view(codes.shape)

    def values(self) -> Tensor:
        levels = self.unscaled(slice(None)).view(len(self.scales), self.group, -1)
        return levels.mul_(self.scales[:, None]).view(self.codes.shape)


def _round_with_feedback(state: _State, problem: Problem) -> None:
    """GPTQ's rounding, from the most used column down, written on H's own Cholesky factor."""
    target, lower, order = problem.target, problem.lower, problem.order
    errors = torch.zeros_like(target)
    for stop in range(len(target), 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        feedback = (lower[start:, start:stop] / lower.diagonal()[start:stop]).T.flip(0)
        columns = order[start:stop].flip(0)
        exact = target[columns]
        aims = linear(feedback[:, stop - start :], errors[stop:].T).add_(exact)
        inner = feedback[:, : stop - start].flip(1)
        errors[start:stop] = state.round_in_turn(columns, aims, exact, inner).flip(0)


def _refit_scales(state: _State, gradient: Tensor, hessian: Tensor) -> Tensor:
    """One least-squares step on each group's scales in turn. Uses up `gradient`, H (W - Q)."""
    scales = state.scales.clone()
    for group in range(len(scales)):
        span = slice(group * state.group, (group + 1) * state.group)
        levels = state.unscaled(span)
        curvature = (levels * (hessian[span, span] @ levels)).sum(0)
        # A finished group's rows of `gradient` hold how far its values moved.
        slope = gradient[span] - linear(hessian[span, : span.start], gradient[: span.start].T)
        step = (levels * slope).sum(0) * reciprocal(curvature)
        # Scales stay positive, which is all that the formats document.
        step = torch.maximum(step, -0.5 * scales[group].abs())
        scales[group] += step
        gradient[span] = levels * step
    return scales


def _revisit_codes(state: _State, target: Tensor, hessian: Tensor, order: Tensor) -> None:
    """Coordinate descent: each column takes its best codes, given all the others."""
    errors = target - state.values()
    for columns in order.flip(0).split(_PANEL):
        coupling = hessian[columns] / hessian.diagonal()[columns, None]
        current = target[columns] - errors[columns]
        aims = linear(coupling, errors.T).add_(current)
        errors[columns] += state.round_in_turn(columns, aims, current, coupling[:, columns])
