"""Choosing each group's scale for the least weighted error."""

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import kernels, rounding
from bitkiln.numerics.grid import Grid, Rounded, reciprocal
from bitkiln.numerics.jit import in_slices

_CANDIDATES = 16


def search_scales(weight: Tensor, importance: Tensor, grid: Grid) -> Tensor:
    """Ideal scales [rows, groups] for an fp32 weight. `importance` weighs its columns."""
    scales = grid.plain_scales(weight)
    ratios = np.linspace(*grid.ratios, _CANDIDATES, dtype=np.float32)
    if not rounding.fused(weight):
        return _search_in_torch(weight, importance, grid, scales, ratios.tolist())
    levels = tuple(np.float32(level) for level in grid.levels)
    constants = (importance.contiguous().numpy(), levels, rounding.midpoints(grid.levels), ratios)
    values, out = weight.contiguous().numpy(), scales.numpy()
    in_slices(
        len(weight), 128, lambda rows: kernels.search_scales(values[rows], *constants, out[rows])
    )
    return scales


def round_with_search(weight: Tensor, grid: Grid) -> Rounded:
    """The best that can be done without statistics."""
    scales = search_scales(weight, weight.new_ones(weight.shape[1]), grid)
    return grid.round_on(weight, grid.store(scales))


def _search_in_torch(
    weight: Tensor, importance: Tensor, grid: Grid, start: Tensor, ratios: list[float]
) -> Tensor:
    groups, weigh = weight.reshape(*start.shape, -1), importance.view(start.shape[1], -1)
    table = weight.new_tensor(grid.levels)
    scales, best = start, torch.zeros_like(start)
    for ratio in ratios:
        codes = grid.codes(groups.flatten(0, 1), reciprocal(start * ratio).view(-1))
        levels = table[codes.int()].view(groups.shape)
        along = (weigh * levels * groups).sum(-1)
        refit = along * reciprocal((weigh * levels * levels).sum(-1))
        scales = torch.where(along * refit > best, refit, scales)
        best = torch.maximum(best, along * refit)
    return scales
