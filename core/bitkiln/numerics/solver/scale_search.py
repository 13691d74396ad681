"""Choosing each group's scale and offset for the least weighted error."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import rounding
from bitkiln.numerics.grid import Grid, Rounded, Scales, reciprocal
from bitkiln.numerics.jit import Kernel, in_slices
from bitkiln.numerics.levels import table_of
from bitkiln.numerics.solver import kernels
from bitkiln.numerics.two_level import TwoLevelGrid

_CANDIDATES = 16
_QUICK_CANDIDATES = 5
_SLICE = 1 << 19


def search_scales(weight: Tensor, importance: Tensor, grid: Grid, quick: bool = False) -> Scales:
    """Stored scales for an fp32 weight. `importance` weighs its columns.

    A `quick` search stands in for plain rounding: it tries less, and has the grid's emphasis.
    """
    search = _Search(weight, importance, grid, grid.emphasis * quick)
    found = search.ideal(candidates(grid, quick))
    stored = grid.store(found.values, found.offsets)
    if isinstance(grid, TwoLevelGrid) and (not quick or len(grid.steps) <= 16):
        return search.best_steps(grid, stored)
    return stored


def round_with_search(weight: Tensor, grid: Grid, quick: bool = False) -> Rounded:
    """The best that can be done without statistics."""
    scales = search_scales(weight, weight.new_ones(weight.shape[1]), grid, quick)
    return grid.round_on(weight, scales)


def candidates(grid: Grid, quick: bool) -> np.ndarray:
    """Multiples of the plain scale, each with how many plain scales the offset moves."""
    count = _QUICK_CANDIDATES if quick else _CANDIDATES
    ratios = np.linspace(*grid.ratios, count, dtype=np.float32)
    if quick and grid.quick_ratios:
        ratios = np.array(grid.quick_ratios, dtype=np.float32)
    low, high = grid.levels[0], grid.levels[-1]
    if grid.has_offsets:
        # A grid that shrinks keeps its lowest, its middle or its highest value in place.
        pairs = [(r, (1 - r) * fixed) for r in ratios for fixed in (low, (low + high) / 2, high)]
    else:
        # With the other sign, the peak falls on the other end of the levels.
        lopsided = grid.signed and low < 0 < high != -low
        signs = (1, min(low / high, high / low)) if lopsided else (1,)
        ratios = np.linspace(*grid.ratios, max(count, 2 * _QUICK_CANDIDATES), dtype=np.float32)
        pairs = [(sign * ratio, 0) for sign in signs for ratio in ratios]
    return np.array(pairs, dtype=np.float32)


class _Search:
    def __init__(self, weight: Tensor, importance: Tensor, grid: Grid, emphasis: float) -> None:
        self._weight, self._grid, self._emphasis = weight.contiguous(), grid, emphasis
        self._importance = importance.contiguous().view(-1, grid.group)
        self._groups = self._weight.view(len(weight), -1, grid.group)

    def ideal(self, tried: np.ndarray) -> Scales:
        found = self._grid.plain_scales(self._weight)
        if not rounding.fused(self._weight):
            return self._ideal_in_torch(found, tried.tolist())
        if self._grid.signed or self._grid.has_offsets or self._emphasis:
            self._run(kernels.search_groups, tried, found.values, found.offsets)
            return found
        values, scales = self._weight.numpy(), found.values.numpy()
        table, ratios = table_of(self._grid.levels), tried[:, 0].copy()
        constants = (self._importance.view(-1).numpy(), table, ratios)
        in_slices(
            len(values), 128, lambda s: kernels.search_scales(values[s], *constants, scales[s])
        )
        return found

    def best_steps(self, grid: TwoLevelGrid, stored: Scales) -> Scales:
        """The nearest step is not always the best, since the codes change with it."""
        unit, offset_unit = (u if u is None else u[..., None] for u in grid.units(stored))
        assert unit is not None
        moves = unit.new_tensor(list(product((0, -1, 1), (0, -1, 1)[: 1 + 2 * grid.has_offsets]))).T
        bounds = grid.steps[0], grid.steps[-1]
        scales = (stored.stored["steps"][..., None] + moves[0]).clamp_(*bounds).mul_(unit)
        offsets = torch.zeros_like(scales)
        if offset_unit is not None:
            offsets.add_(stored.stored["offset_steps"][..., None]).add_(moves[1])
            offsets.clamp_(*bounds).mul_(offset_unit)
        errors = torch.empty_like(scales)
        if rounding.fused(scales):
            self._run(kernels.rounding_errors, scales, offsets, errors)
        for number in range(0 if rounding.fused(scales) else errors.shape[-1]):
            tried = Scales(scales[..., number], offsets=offsets[..., number])
            values = grid.values(grid.round_on(self._weight, tried)).view(self._groups.shape)
            errors[..., number] = (self._weighing() * (values - self._groups).square()).sum(-1)
        best = errors.argmin(-1, keepdim=True)
        scales, offsets = (tried.gather(-1, best)[..., 0] for tried in (scales, offsets))
        return grid.store_in(stored, scales, offsets if grid.has_offsets else None)

    def _run(self, kernel: Kernel, *arguments: object) -> None:
        """Tensors among `arguments` start with [rows, groups]."""
        if self._grid.group % 2:
            raise ValueError("a group needs an even number of weights")
        count, emphasis = len(self._importance), np.float32(self._emphasis)
        importance = self._importance[torch.arange(count + kernels.GROUPS, device="cpu") % count]
        constants = importance.T.contiguous().numpy(), emphasis, table_of(self._grid.levels)

        def run(rows: slice) -> None:
            groups, *rest = (
                item[rows].flatten(0, 1).numpy() if isinstance(item, Tensor) else item
                for item in (self._groups, *arguments)
            )
            kernel(groups, *constants, *rest)

        in_slices(len(self._weight), max(_SLICE // self._weight.shape[1], 1), run)

    def _weighing(self) -> Tensor:
        sizes = self._groups.abs() * (self._groups.square().mean(-1, keepdim=True) + 1e-30).rsqrt()
        return self._importance * (1 + self._emphasis * sizes)

    def _ideal_in_torch(self, start: Scales, tried: list[list[float]]) -> Scales:
        grid, groups, weigh = self._grid, self._groups, self._weighing()
        table, total = groups.new_tensor(grid.levels), reciprocal(weigh.sum(-1))

        def mean(values: Tensor) -> Tensor:
            return (weigh * values).sum(-1) * total

        scales, offsets, best = start.values, start.offsets, torch.zeros_like(start.values)
        for ratio, steps in tried:
            moved = None if start.offsets is None else start.offsets + start.values * steps
            codes = grid.round_on(self._weight, Scales(start.values * ratio, offsets=moved)).codes
            levels = table[codes.int()].view(groups.shape)
            centred = levels if offsets is None else levels - mean(levels)[..., None]
            along, spread = mean(centred * groups), mean(centred * centred)
            refit = along * reciprocal(spread)
            better = (along * refit > best) & (spread > 1e-5 * mean(levels * levels))
            scales = torch.where(better, refit, scales)
            best = torch.where(better, along * refit, best)
            if offsets is not None:
                offsets = torch.where(better, mean(groups) - refit * mean(levels), offsets)
        return Scales(scales, offsets=offsets)
