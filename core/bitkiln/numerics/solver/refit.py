"""Refitting scales and offsets to the codes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitkiln.numerics.grid import Grid, reciprocal
from bitkiln.numerics.matmul import add_product
from bitkiln.numerics.solver import gpu
from bitkiln.numerics.solver.solution import Solution, panel_size
from bitkiln.numerics.two_level import TwoLevelGrid


@dataclass(frozen=True)
class Fit:
    """What refitting needs to know of each group, as [layers, groups, outputs].

    A group's error is least at one step of its scale and one shift of its values. Other moves s
    and t add curvature x (s - step)² + total x (t - shift)².
    """

    scales: Tensor
    offsets: Tensor | None
    units: list[Tensor]
    levels: Tensor
    """[layers, inputs, outputs], less `mean`."""
    mean: Tensor
    """The offset takes up the levels' mean, so that step and shift are fitted independently."""
    curvature: Tensor
    total: Tensor


def refit_scales(
    solution: Solution, errors: Tensor, hessian: Tensor
) -> tuple[Tensor, Tensor | None]:
    """One least-squares step on each group in turn. Uses up `errors`, which are W - Q."""
    grid, fit = solution.grid, _fit_of(solution, hessian)
    errors = errors.view(fit.levels.shape)
    size = max(panel_size(errors) // grid.group, 1) * grid.group
    refit = (
        gpu.refit_panel if gpu.takes(errors) and grid.group in gpu.REFIT_GROUPS else _refit_panel
    )
    for start in range(0, errors.shape[1], size):
        panel = slice(start, start + size)
        moves = add_product(errors.new_zeros(errors[:, panel].shape), hessian[:, panel], errors)
        refit(grid, fit, start, moves, hessian[:, panel, panel])
        errors[:, panel] -= moves
    return fit.scales.flatten(0, 1), None if fit.offsets is None else fit.offsets.flatten(0, 1)


def _fit_of(solution: Solution, hessian: Tensor) -> Fit:
    layers, size = len(hessian), solution.grid.group
    shape = layers, len(solution.scales) // layers, -1
    inner = hessian.view(*shape[:2], size, shape[1], size).diagonal(0, 1, 3).permute(0, 3, 1, 2)
    levels = solution.levels(slice(None)).view(*shape[:2], size, -1)
    scales, offsets = solution.scales.view(shape).clone(), None
    total, mean, floor = (
        inner.sum((2, 3))[..., None].contiguous(),
        torch.zeros_like(scales),
        0.0 * scales,
    )
    if solution.offsets is not None:
        offsets = solution.offsets.view(shape).clone()
        mean = (inner.sum(2, keepdim=True) @ levels)[:, :, 0] / total
        levels -= mean[:, :, None]
        floor += 1e-4 * inner.diagonal(0, 2, 3).sum(2, keepdim=True)
    curvature = (inner @ levels).mul_(levels).sum(2)
    curvature *= curvature > floor
    units = [unit.view(shape) for unit in solution.units()]
    return Fit(scales, offsets, units, levels.flatten(1, 2), mean, curvature, total)


def _refit_panel(grid: Grid, fit: Fit, start: int, slopes: Tensor, hessian: Tensor) -> None:
    """`slopes` are the panel's rows of H (W - Q), and become how far its values have moved."""
    for first in range(0, slopes.shape[1], grid.group):
        rows, at = slice(first, first + grid.group), (slice(None), (start + first) // grid.group)
        slope = add_product(slopes[:, rows], hessian[:, rows, :first], slopes[:, :first], -1)
        levels = fit.levels[:, start:][:, rows]
        step = (levels * slope).sum(1) * reciprocal(fit.curvature[at])
        shift = torch.zeros_like(step) if fit.offsets is None else slope.sum(1) / fit.total[at]
        if isinstance(grid, TwoLevelGrid):
            step, shift = _whole_steps(grid, fit, at, step, shift)
        elif not grid.signed:
            step = torch.maximum(step, -0.5 * fit.scales[at].abs())
        fit.scales[at] += step
        if fit.offsets is not None:
            fit.offsets[at] += shift - fit.mean[at] * step
        torch.addcmul(shift[:, None], levels, step[:, None], out=slope)


def _whole_steps(
    grid: TwoLevelGrid, fit: Fit, at: tuple[slice, int], step: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor]:
    """The best moves that the grid can store. Staying is among those tried, so none harms."""
    scale, unit, mean = fit.scales[at], fit.units[0][at], fit.mean[at]
    aims = torch.stack([step, step - unit, step + unit])
    steps = grid.nearest_steps(scale + aims, unit) * unit - scale
    steps = torch.cat([torch.zeros_like(steps[:1]), steps])
    shifts = torch.zeros_like(steps)
    if fit.offsets is not None:
        still, unit = fit.offsets[at] - mean * steps, fit.units[1][at]
        shifts = grid.nearest_steps(still + shift, unit) * unit - still
    errors = fit.curvature[at] * (steps - step) ** 2 + fit.total[at] * (shifts - shift) ** 2
    best = errors.min(0, keepdim=True).indices
    return steps.gather(0, best)[0], shifts.gather(0, best)[0]
