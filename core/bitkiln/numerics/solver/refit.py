"""Refitting scales and offsets to the codes."""

import torch
from torch import Tensor

from bitkiln.numerics import gpu
from bitkiln.numerics.feedback.panel import Fit
from bitkiln.numerics.grid import Grid
from bitkiln.numerics.matmul import add_product
from bitkiln.numerics.rounding import reciprocal
from bitkiln.numerics.solver.solution import Solution, panel_size


def refit_scales(
    solution: Solution, errors: Tensor, hessian: Tensor
) -> tuple[Tensor, Tensor | None]:
    """One least-squares step on each group in turn. Overwrites `errors`, which are W - Q."""
    grid, fit = solution.grid, _fit_of(solution, hessian)
    errors = errors.view(fit.levels.shape)
    size = max(panel_size(errors) // grid.group, 1) * grid.group
    for start in range(0, errors.shape[1], size):
        panel = slice(start, start + size)
        moves = add_product(errors.new_zeros(errors[:, panel].shape), hessian[:, panel], errors)
        if gpu.takes(errors) and grid.group in gpu.REFIT_GROUPS:
            gpu.refit_panel(grid.spec, fit, start, moves, hessian[:, panel, panel])
        else:
            _refit_panel(grid, fit, start, moves, hessian[:, panel, panel])
        errors[:, panel] -= moves
    return fit.scales.flatten(0, 1), None if fit.offsets is None else fit.offsets.flatten(0, 1)


def _fit_of(solution: Solution, hessian: Tensor) -> Fit:
    layers, size = len(hessian), solution.grid.group
    shape = layers, len(solution.scales.values) // layers, -1
    inner = hessian.view(*shape[:2], size, shape[1], size).diagonal(0, 1, 3).permute(0, 3, 1, 2)
    levels = solution.levels().view(*shape[:2], size, -1)
    scales, offsets = solution.scales.values.view(shape).clone(), None
    total = inner.sum((2, 3))[..., None].contiguous()
    mean, floor = torch.zeros_like(scales), torch.zeros_like(scales)
    if solution.scales.offsets is not None:
        offsets = solution.scales.offsets.view(shape).clone()
        mean = (inner.sum(2, keepdim=True) @ levels)[:, :, 0] / total
        levels -= mean[:, :, None]
        floor += 1e-4 * inner.diagonal(0, 2, 3).sum(2, keepdim=True)
    curvature = (inner @ levels).mul_(levels).sum(2)
    curvature *= curvature > floor
    units = [unit.view(shape) for unit in solution.units]
    return Fit(scales, offsets, units, levels.flatten(1, 2), mean, curvature, total)


def _refit_panel(grid: Grid, fit: Fit, start: int, slopes: Tensor, hessian: Tensor) -> None:
    """`slopes` are the panel's rows of H (W - Q), and become how far its values have moved."""
    for first in range(0, slopes.shape[1], grid.group):
        rows, group = slice(first, first + grid.group), (start + first) // grid.group
        at = slice(None), group
        slope = add_product(slopes[:, rows], hessian[:, rows, :first], slopes[:, :first], -1)
        levels = fit.levels[:, start:][:, rows]
        step = (levels * slope).sum(1) * reciprocal(fit.curvature[at])
        shift = torch.zeros_like(step) if fit.offsets is None else slope.sum(1) / fit.total[at]
        step, shift = grid.storable_move(fit, group, step, shift)
        fit.scales[at] += step
        if fit.offsets is not None:
            fit.offsets[at] += shift - fit.mean[at] * step
        torch.addcmul(shift[:, None], levels, step[:, None], out=slope)
