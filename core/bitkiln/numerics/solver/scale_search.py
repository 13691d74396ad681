"""Choosing each group's scale and offset for the least weighted error."""

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import rounding
from bitkiln.numerics.grid import Grid, Rounded, Scales, reciprocal
from bitkiln.numerics.jit import in_slices
from bitkiln.numerics.levels import table_of
from bitkiln.numerics.solver import kernels

_CANDIDATES = 16


def search_scales(weight: Tensor, importance: Tensor, grid: Grid) -> Scales:
    """Stored scales for an fp32 weight. `importance` weighs its columns."""
    found, candidates = grid.plain_scales(weight), _candidates(grid)
    if not rounding.fused(weight):
        found = _search_in_torch(weight, importance, grid, found, candidates.tolist())
        return grid.store(found.values, found.offsets)
    values, weigh = weight.contiguous().numpy(), importance.contiguous().numpy()
    table = table_of(grid.levels)

    def search(rows: slice) -> None:
        scales = found.values[rows].numpy()
        if found.offsets is None:
            kernels.search_scales(values[rows], weigh, table, candidates[:, 0].copy(), scales)
        else:
            offsets = found.offsets[rows].numpy()
            kernels.search_scales_and_offsets(
                values[rows], weigh, table, candidates, scales, offsets
            )

    in_slices(len(weight), 128, search)
    return grid.store(found.values, found.offsets)


def round_with_search(weight: Tensor, grid: Grid) -> Rounded:
    """The best that can be done without statistics."""
    return grid.round_on(weight, search_scales(weight, weight.new_ones(weight.shape[1]), grid))


def _candidates(grid: Grid) -> np.ndarray:
    """Multiples of the plain scale, each with how many plain steps the offset moves."""
    ratios = np.linspace(*grid.ratios, _CANDIDATES, dtype=np.float32)
    low, high = grid.levels[0], grid.levels[-1]
    if grid.has_offsets:
        # A grid that shrinks keeps its lowest, its middle or its highest value in place.
        pairs = [(r, (1 - r) * fixed) for r in ratios for fixed in (low, (low + high) / 2, high)]
    else:
        # With the other sign, the peak falls on the other end of the levels.
        lopsided = grid.signed and low < 0 < high != -low
        signs = (1, min(low / high, high / low)) if lopsided else (1,)
        pairs = [(sign * ratio, 0) for sign in signs for ratio in ratios]
    return np.array(pairs, dtype=np.float32)


def _search_in_torch(
    weight: Tensor, importance: Tensor, grid: Grid, start: Scales, candidates: list[list[float]]
) -> Scales:
    groups = weight.reshape(*start.values.shape, -1)
    weigh, table = importance.view(groups.shape[1], -1), weight.new_tensor(grid.levels)

    def mean(values: Tensor) -> Tensor:
        return (weigh * values).sum(-1) / weigh.sum(-1)

    scales, offsets, best = start.values, start.offsets, torch.zeros_like(start.values)
    for ratio, steps in candidates:
        moved = None if start.offsets is None else start.offsets + start.values * steps
        codes = grid.round_on(weight, Scales(start.values * ratio, offsets=moved)).codes
        levels = table[codes.int()].view(groups.shape)
        centred = levels if offsets is None else levels - mean(levels)[..., None]
        along, spread = mean(centred * groups), mean(centred * centred)
        refit = along * reciprocal(spread)
        better = (along * refit > best) & (spread > 1e-5 * mean(levels * levels))
        scales, best = torch.where(better, refit, scales), torch.where(better, along * refit, best)
        if offsets is not None:
            offsets = torch.where(better, mean(groups) - refit * mean(levels), offsets)
    return Scales(scales, offsets=offsets)
