"""The quick method's solver: a scale search, then one pass of error feedback."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.numerics.matmul import add_product
from bitkiln.numerics.solver.low_rank import Feedback
from bitkiln.numerics.solver.problem import UnusableStatistics
from bitkiln.numerics.solver.scale_search import search_scales
from bitkiln.numerics.solver.solution import Solution


def solve_quickly(weight: Tensor, grid: Grid, panels: Sequence[Feedback]) -> Rounded:
    """For an fp32 weight [outputs, inputs]. Exact zeros stay zeros on a grid that has a zero."""
    target, rescale = weight.T.contiguous(), grid.scales_with_feedback
    importance = target.new_empty(len(target))
    for panel in panels:
        importance[panel.columns] = panel.importance
    has_zero = 0 in grid.levels and not grid.has_offsets
    pruned = target == 0 if has_zero else torch.zeros_like(target, dtype=torch.bool)
    scales = search_scales(weight, importance, grid, quick=rescale, final=not rescale)
    solution = Solution([grid], [scales], pruned)
    state = target.new_zeros(len(panels[0].factor), len(weight))
    for panel in panels:
        exact = target[panel.columns]
        aims = add_product(exact.clone(), panel.gain, state)
        weights = panel.importance[None] if rescale else None
        errors = solution.round(
            panel.columns[None], aims[None], exact[None], panel.coupling[None], weights
        )
        add_product(state, panel.factor, errors[0])
    if not state.isfinite().all():
        raise UnusableStatistics
    if rescale:
        solution.rescale(solution.scales.values, solution.scales.offsets)
    return solution.results()[0]
