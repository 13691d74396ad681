"""Codes and scales that keep a layer's output close to the original's. It knows no format.

With H the inputs' Gram matrix, it minimises tr((W - Q) H (W - Q)ᵀ) over the grid's values Q:

1. Refit W toward the original's output, which cancels earlier layers' error (as QEP and GPTAQ do).
2. Search each group's scale and offset, and round them to what the file stores.
3. Round column by column, feeding each column's error to those still to come (GPTQ).
   The grid does that itself, and may choose each group's scale and offset again on the way.
4. Alternately refit the scales to the codes and revisit every code.
5. If a few directions of the output dominate the loss, cancel the error along them.
   If not, and the grid chooses scales in step 3, feed errors between a head's rows.

Inside, matrices are [inputs, outputs], so that one column of the weight is one contiguous row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, zip_longest

import torch
from torch import Tensor

from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.numerics.matmul import add_product
from bitkiln.numerics.solver.directions import cancel_errors, find_directions, per_step
from bitkiln.numerics.solver.heads import find_heads, round_in_stages
from bitkiln.numerics.solver.problem import Problem, UnusableStatistics, build_problem, join
from bitkiln.numerics.solver.refit import refit_scales
from bitkiln.numerics.solver.scale_search import search_scales
from bitkiln.numerics.solver.solution import Solution, panel_size
from bitkiln.numerics.solver.statistics import Statistics


@dataclass(frozen=True)
class Layer:
    """fp32 weights that share their input, each on its own grid."""

    weights: Sequence[Tensor]
    grids: Sequence[Grid]
    statistics: Statistics


def solve(
    weights: Sequence[Tensor],
    grids: Sequence[Grid],
    statistics: Statistics,
    gradients: Sequence[Tensor | None] = (),
) -> list[Rounded]:
    """Solve one `Layer`. Overwrites `statistics`. Exact zeros stay zeros on a grid that has a zero.

    `gradients` are samples [tokens, outputs] of the loss's gradient at each weight's outputs.
    """
    layer = Layer(weights, grids, statistics)
    return _solve([layer], _problem_of(layer), gradients)[0]


def solve_batch(layers: Sequence[Layer]) -> list[list[Rounded]]:
    """Solve layers of the same shapes and kinds of grid, such as experts, in the same steps."""
    return _solve(layers, join(list(map(_problem_of, layers))), ())


def _problem_of(layer: Layer) -> Problem:
    groups = {size for grid in layer.grids for size in grid.adjacent}
    return build_problem(torch.cat(list(layer.weights)), layer.statistics, groups)


def _solve(
    layers: Sequence[Layer], whole: Problem, gradients: Sequence[Tensor | None]
) -> list[list[Rounded]]:
    results: list[list[Rounded]] = [[] for _ in layers]
    sizes = [len(weight) for weight in layers[0].weights]
    kinds = [
        (grid.spec, grid.name, grid.adjacent, g is None)
        for grid, g in zip_longest(layers[0].grids, gradients)
    ]
    for _, run in groupby(range(len(sizes)), kinds.__getitem__):
        numbers = list(run)
        alike = slice(numbers[0], numbers[-1] + 1)
        outputs = slice(sum(sizes[: alike.start]), sum(sizes[: alike.stop]))
        problem = replace(whole, target=whole.target[:, outputs].contiguous())
        solution = _first_solution(layers, alike, problem)
        for _ in range(solution.grid.sweeps):
            errors = solution.errors(problem.target)
            solution.rescale(*refit_scales(solution, errors, problem.hessian))
            del errors
            _revisit_codes(problem, solution, problem.target)
        if not solution.scales.values.isfinite().all():
            raise UnusableStatistics
        if known := [sample for sample in gradients[alike] if sample is not None]:
            _pass_between_rows(problem, solution, torch.cat(known, 1))
        rounded = iter(solution.results())
        for found in results:
            found += [next(rounded) for _ in numbers]
    return results


def _pass_between_rows(problem: Problem, solution: Solution, gradients: Tensor) -> None:
    samples, steps = per_step(gradients, solution.scales.values)
    if directions := find_directions(samples, steps):
        again = partial(_round_again, problem)
        cancel_errors(solution, problem.target, problem.hessian[0], directions, again)
    elif solution.grid.scales_with_feedback and (heads := find_heads(samples, steps)):
        again = partial(_round_with_feedback, problem, rescale=True)
        round_in_stages(solution, problem.target, heads, again)


def _first_solution(layers: Sequence[Layer], alike: slice, problem: Problem) -> Solution:
    grids = [grid for layer in layers for grid in layer.grids[alike]]
    weights = [weight for layer in layers for weight in layer.weights[alike]]
    target = problem.target.unflatten(0, (len(layers), -1))
    pruned = torch.zeros_like(target, dtype=torch.bool)
    if 0 in grids[0].levels and not grids[0].has_offsets:
        pruned.mT.copy_(torch.cat([weight == 0 for weight in weights]).view(pruned.mT.shape))
    pieces = target.masked_fill(pruned, 0).mT.flatten(0, 1).split([len(w) for w in weights])
    importances = problem.importance.repeat_interleave(len(grids) // len(layers), 0)
    rescale = grids[0].scales_with_feedback
    scales = [
        search_scales(piece.contiguous(), importance, grid, quick=rescale, final=not rescale)
        for piece, importance, grid in zip(pieces, importances, grids, strict=True)
    ]
    del pieces
    solution = Solution(grids, scales, pruned.flatten(0, 1), len(layers))
    _round_with_feedback(problem, solution, problem.target, rescale)
    if rescale:
        solution.rescale(solution.scales.values, solution.scales.offsets)
    return solution


def _round_again(problem: Problem, solution: Solution, target: Tensor) -> None:
    _round_with_feedback(problem, solution, target)
    _revisit_codes(problem, solution, target)


def _round_with_feedback(
    problem: Problem, solution: Solution, target: Tensor, rescale: bool = False
) -> None:
    """GPTQ's rounding, from the input with the most energy down."""
    errors, size = target.new_empty(*problem.order.shape, target.shape[1]), panel_size(target)
    for start in range(0, errors.shape[1], size):
        panel = slice(start, start + size)
        columns, feedback = problem.order[:, panel], problem.feedback[:, panel]
        exact = target[columns]
        aims = add_product(exact.clone(), feedback[..., :start], errors[:, :start])
        importance = problem.importance.take(columns) if rescale else None
        errors[:, panel] = solution.round(columns, aims, exact, feedback[..., panel], importance)


def _revisit_codes(problem: Problem, solution: Solution, target: Tensor) -> None:
    """Coordinate descent: each column takes its best codes, given all the others."""
    errors, (layers, width) = solution.errors(target), problem.order.shape
    rows, diagonal = problem.hessian.flatten(0, 1), problem.hessian.diagonal(0, 1, 2).flatten()
    size = panel_size(target)
    for columns, own in zip(
        problem.order.split(size, 1), (problem.order % width).split(size, 1), strict=True
    ):
        coupling, before = rows[columns].div_(diagonal[columns, None]), errors[columns]
        current = target[columns].sub_(before)
        aims = add_product(current.clone(), coupling, errors.view(layers, width, -1))
        inner = coupling.take_along_dim(own[:, None], 2)
        errors[columns] = before.add_(solution.round(columns, aims, current, inner))
