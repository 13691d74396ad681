"""Codes and scales that keep a layer's output close to the original's. It knows no format.

With H the inputs' Gram matrix, it minimises tr((W - Q) H (W - Q)ᵀ) over the grid's values Q:

1. Refit W toward the original's output, which cancels earlier layers' error (as QEP and GPTAQ do).
2. Search each group's scale and offset, and round them to what the file stores.
3. Round column by column, feeding each column's error to those still to come (GPTQ).
4. In turn, refit the scales to the codes and revisit every code.
5. If a few directions of the output do most of the harm, cancel the error along them.

Inside, matrices are [inputs, outputs], so that one column of the weight is one contiguous row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

import torch
from torch import Tensor

from bitkiln.numerics.grid import Grid, Rounded, reciprocal
from bitkiln.numerics.matmul import linear
from bitkiln.numerics.solver.problem import Problem, UnusableStatistics, build_problem
from bitkiln.numerics.solver.scale_search import search_scales
from bitkiln.numerics.solver.sensitivity import cancel_errors, find_sensitivity
from bitkiln.numerics.solver.solution import Solution
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.numerics.two_level import TwoLevelGrid

_SWEEPS = 2
_PANEL = 128


def solve(
    weights: Sequence[Tensor],
    grids: Sequence[Grid],
    statistics: Statistics,
    gradients: Sequence[Tensor | None] = (),
) -> list[Rounded]:
    """For fp32 weights that share their input, each on its own grid. Uses up `statistics`.

    `gradients` are samples [tokens, outputs] of what each weight's outputs do further on.
    Exact zeros stay zeros on a grid that has a zero.
    """
    problem = build_problem(torch.cat(list(weights)), statistics)
    hessian, order = problem.hessian, problem.order
    solutions, sensitivities, start = [], [], 0
    layers = zip_longest(weights, grids, gradients)
    for _, run in groupby(layers, lambda layer: (_kind(layer[1]), layer[2] is None)):
        alike, their_grids, samples = zip(*run, strict=True)
        stop = start + sum(map(len, alike))
        target, start = problem.target[:, start:stop].contiguous(), stop
        solution = _first_solution(alike, their_grids, target, problem)
        solutions.append((solution, target))
        sensitivities.append(
            None if samples[0] is None else find_sensitivity(torch.cat(samples, 1), solution.scales)
        )
    lower = problem.lower if any(sensitivities) else None
    del problem
    for solution, target in solutions * _SWEEPS:
        gradient = linear(hessian, (target - solution.values()).T)
        solution.rescale(*_refit_scales(solution, gradient, hessian))
        del gradient
        _revisit_codes(solution, target, hessian, order)
    if not all(solution.scales.isfinite().all() for solution, _ in solutions):
        raise UnusableStatistics

    def round_again(part: Solution, aims: Tensor) -> None:
        assert lower is not None
        _round_with_feedback(part, aims, lower, order)
        _revisit_codes(part, aims, hessian, order)

    for (solution, target), sensitivity in zip(solutions, sensitivities, strict=True):
        if sensitivity:
            cancel_errors(solution, target, hessian, sensitivity, round_again)
    return [rounded for solution, _ in solutions for rounded in solution.results()]


def _kind(grid: Grid) -> tuple[object, ...]:
    steps = grid.steps if isinstance(grid, TwoLevelGrid) else None
    return grid.levels, grid.group, grid.signed, grid.has_offsets, steps


def _first_solution(
    weights: Sequence[Tensor], grids: Sequence[Grid], target: Tensor, problem: Problem
) -> Solution:
    has_zero = 0 in grids[0].levels and not grids[0].has_offsets
    pruned = (torch.cat([weight == 0 for weight in weights]) & has_zero).T.contiguous()
    importance = torch.empty_like(problem.lower[0])
    importance[problem.order] = problem.lower.diagonal() ** 2
    pieces = target.masked_fill(pruned, 0).T.split([len(weight) for weight in weights])
    scales = [
        search_scales(piece.contiguous(), importance, grid)
        for grid, piece in zip(grids, pieces, strict=True)
    ]
    del pieces
    solution = Solution(grids, scales, pruned)
    _round_with_feedback(solution, target, problem.lower, problem.order)
    return solution


def _round_with_feedback(solution: Solution, target: Tensor, lower: Tensor, order: Tensor) -> None:
    """GPTQ's rounding, from the most used column down, written on H's own Cholesky factor."""
    errors = torch.zeros_like(target)
    for stop in range(len(target), 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        feedback = (lower[start:, start:stop] / lower.diagonal()[start:stop]).T.flip(0)
        columns = order[start:stop].flip(0)
        exact = target[columns]
        aims = linear(feedback[:, stop - start :], errors[stop:].T).add_(exact)
        inner = feedback[:, : stop - start].flip(1)
        errors[start:stop] = solution.round_in_turn(columns, aims, exact, inner).flip(0)


def _refit_scales(
    solution: Solution, gradient: Tensor, hessian: Tensor
) -> tuple[Tensor, Tensor | None]:
    """One least-squares step on each group's scales and offsets in turn.

    Uses up `gradient`, which is H (W - Q).
    """
    grid, scales, units = solution.grid, solution.scales.clone(), solution.units()
    offsets = None if solution.offsets is None else solution.offsets.clone()
    for group in range(len(scales)):
        span = slice(group * grid.group, (group + 1) * grid.group)
        levels, inner = solution.levels(span), hessian[span, span]
        # A finished group's rows of `gradient` hold how far its values moved.
        slope = gradient[span] - linear(hessian[span, : span.start], gradient[: span.start].T)
        total = inner.sum()
        # The offset takes up the levels' mean, so that scale and shift are fitted independently.
        mean = shift = torch.zeros_like(scales[group])
        if offsets is not None:
            mean, shift = inner.sum(0) @ levels / total, slope.sum(0) / total
            levels -= mean
        curvature = (levels * (inner @ levels)).sum(0)
        if offsets is not None:
            curvature *= curvature > 1e-4 * inner.diagonal().sum()
        step = (levels * slope).sum(0) * reciprocal(curvature)
        if isinstance(grid, TwoLevelGrid):
            now = [scales[group], *([] if offsets is None else [offsets[group]])]
            fit = _Fit(step, shift, mean, curvature, total)
            step, shift = fit.whole_steps(grid, now, [unit[group] for unit in units])
        elif not grid.signed:
            step = torch.maximum(step, -0.5 * scales[group].abs())
        scales[group] += step
        gradient[span] = levels * step
        if offsets is not None:
            offsets[group] += shift - mean * step
            gradient[span] += shift
    return scales, offsets


@dataclass(frozen=True)
class _Fit:
    """The error grows by curvature x (s - step)² + total x (t - shift)² for other moves s and t."""

    step: Tensor
    shift: Tensor
    mean: Tensor
    curvature: Tensor
    total: Tensor

    def whole_steps(
        self, grid: TwoLevelGrid, now: list[Tensor], units: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The best moves that the grid can store. Staying is among those tried, so none harms."""
        aims = self.step + self.step.new_tensor([[0.0], [-1.0], [1.0]]) * units[0]
        steps = grid.nearest_steps(now[0] + aims, units[0]) * units[0] - now[0]
        steps = torch.cat([torch.zeros_like(steps[:1]), steps])
        shifts = torch.zeros_like(steps)
        if grid.has_offsets:
            aims = now[1] + self.shift - self.mean * steps
            shifts = grid.nearest_steps(aims, units[1]) * units[1] - now[1] + self.mean * steps
        errors = self.curvature * (steps - self.step) ** 2 + self.total * (shifts - self.shift) ** 2
        best = errors.argmin(0, keepdim=True)
        return steps.gather(0, best)[0], shifts.gather(0, best)[0]


def _revisit_codes(solution: Solution, target: Tensor, hessian: Tensor, order: Tensor) -> None:
    """Coordinate descent: each column takes its best codes, given all the others."""
    errors = target - solution.values()
    for columns in order.flip(0).split(_PANEL):
        coupling = hessian[columns] / hessian.diagonal()[columns, None]
        current = target[columns] - errors[columns]
        aims = linear(coupling, errors.T).add_(current)
        errors[columns] += solution.round_in_turn(columns, aims, current, coupling[:, columns])
