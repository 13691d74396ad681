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

_LARGEST_GAIN = 1.5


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
    rounded = solution.results()[0]
    if not grid.coarse:
        return rounded
    gains = _gains(target, solution.values(), state, panels)
    return Rounded(rounded.codes, grid.stretched(rounded.scales, gains[:, None]))


def _gains(target: Tensor, values: Tensor, errors: Tensor, panels: Sequence[Feedback]) -> Tensor:
    """What brings each output back to its size: wᵀHw / wᵀHq. `errors` is Vᵀ (w - q).

    The least error leaves every output a little too small, and the layers multiply that.
    """
    leading, whole, lost = torch.zeros_like(errors), *target.new_zeros(2, target.shape[1])
    for panel in panels:
        exact = target[panel.columns]
        add_product(leading, panel.factor, exact)
        whole += panel.diagonal @ exact.square()
        lost += panel.diagonal @ (exact * (exact - values[panel.columns]))
    whole += leading.square().sum(0)
    lost += (leading * errors).sum(0)
    return torch.div(whole, whole - lost).nan_to_num_(1).clamp_(1 / _LARGEST_GAIN, _LARGEST_GAIN)
