"""Choosing each group's scale and offset for the least weighted error."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import rounding
from bitkiln.numerics.grid import ANCHORS, Grid, Rounded, Scales, reciprocal
from bitkiln.numerics.jit import Kernel, in_slices
from bitkiln.numerics.levels import table_of
from bitkiln.numerics.simd import LANES
from bitkiln.numerics.solver import gpu, kernels
from bitkiln.numerics.two_level import TwoLevelGrid

_CANDIDATES = 16
_QUICK_CANDIDATES = 5
_SLICE = 1 << 21


def search_scales(weight: Tensor, importance: Tensor, grid: Grid, quick: bool = False) -> Scales:
    """Stored scales for a weight. `importance` weighs its columns.

    A `quick` search stands in for plain rounding: it tries less, and has the grid's emphasis.
    """
    search = _Search(weight, importance, grid, grid.emphasis * quick)
    found = search.ideal(candidates(grid, quick))
    stored = grid.store(found.values, found.offsets)
    if isinstance(grid, TwoLevelGrid) and (not quick or grid.has_offsets or len(grid.steps) <= 16):
        return search.best_steps(grid, stored)
    return stored


def search_units(weight: Tensor, importance: Tensor, grid: Grid) -> Scales:
    """Quickly, for a two-level grid whose steps will be chosen again."""
    found = _Search(weight, importance, grid, grid.emphasis).ideal(candidates(grid, quick=True))
    return grid.store(found.values, found.offsets)


def round_with_search(weight: Tensor, grid: Grid, quick: bool = False) -> Rounded:
    """The best that can be done without statistics."""
    scales = search_scales(
        weight, weight.new_ones(weight.shape[1], dtype=torch.float32), grid, quick
    )
    return grid.round_on(weight, scales)


def best_scales(weight: Tensor, grid: Grid, tried: Sequence[Scales]) -> Scales:
    """For each group, the one of these stored scales and offsets that rounds it best."""
    scales = torch.stack([one.values for one in tried])
    offsets = torch.stack([0 * one.values if one.offsets is None else one.offsets for one in tried])
    search = _Search(weight, scales.new_ones(weight.shape[1]), grid, 0)
    scales, offsets = search.best_of(scales, offsets)
    return grid.store(scales, offsets if grid.has_offsets else None)


def candidates(grid: Grid, quick: bool) -> np.ndarray:
    """Multiples of the plain scale, each with how many plain scales the offset moves."""
    count = _QUICK_CANDIDATES if quick else _CANDIDATES
    ratios = np.linspace(*grid.ratios, count, dtype=np.float32)
    if quick and grid.quick_ratios:
        ratios = np.array(grid.quick_ratios, dtype=np.float32)
    low, high = grid.levels[0], grid.levels[-1]
    if grid.has_offsets:
        anchors = grid.quick_anchors if quick else ANCHORS
        pairs = [(r, (1 - r) * (low + (high - low) * place)) for r in ratios for place in anchors]
    else:
        # With the other sign, the peak falls on the other end of the levels.
        lopsided = grid.signed and low < 0 < high != -low
        signs = (1, min(low / high, high / low)) if lopsided else (1,)
        ratios = np.linspace(*grid.ratios, max(count, 2 * _QUICK_CANDIDATES), dtype=np.float32)
        pairs = [(sign * ratio, 0) for sign in signs for ratio in ratios]
    return np.array(pairs, dtype=np.float32)


class _Search:
    def __init__(self, weight: Tensor, importance: Tensor, grid: Grid, emphasis: float) -> None:
        weight = weight if rounding.fused(weight) else weight.float()
        self._weight, self._grid, self._emphasis = weight.contiguous(), grid, emphasis
        self._importance = importance.contiguous().view(-1, grid.group)
        self._groups = self._weight.view(len(weight), -1, grid.group)

    def ideal(self, tried: np.ndarray) -> Scales:
        found = self._grid.plain_scales(self._weight)
        if gpu.takes(self._weight) and self._grid.group <= gpu.LARGEST_SEARCHED_GROUP:
            given = self._weight, self._importance, self._emphasis
            return gpu.search_groups(self._grid, *given, found, found.values.new_tensor(tried))
        if not rounding.fused(self._weight):
            return self._ideal_in_torch(found, tried.tolist())
        offsets = None if found.offsets is None else found.offsets[None]
        self._run(
            kernels.search_groups, tried, self._grid.caps_offsets, found.values[None], offsets
        )
        return found

    def best_steps(self, grid: TwoLevelGrid, stored: Scales) -> Scales:
        """The nearest step is not always the best, since the codes change with it."""
        unit, offset_unit = grid.units(stored)
        pairs = product((0, -1, 1), (0, -1, 1)[: 1 + 2 * grid.has_offsets])
        moves, bounds = (
            unit.new_tensor(list(pairs)).T[..., None, None],
            (grid.steps[0], grid.steps[-1]),
        )
        scales = (stored.stored["steps"] + moves[0]).clamp_(*bounds).mul_(unit)
        offsets = torch.zeros_like(scales)
        if offset_unit is not None:
            offsets.add_(stored.stored["offset_steps"]).add_(moves[1])
            offsets.clamp_(*bounds).mul_(offset_unit)
        scales, offsets = self.best_of(scales, offsets)
        return grid.store_in(stored, scales, offsets if grid.has_offsets else None)

    def best_of(self, scales: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        errors, grid = torch.empty_like(scales), self._grid
        if rounding.fused(scales):
            self._run(kernels.rounding_errors, scales, offsets, errors)
        for number in range(0 if rounding.fused(scales) else len(errors)):
            tried = Scales(scales[number], offsets=offsets[number])
            values = grid.values(grid.round_on(self._weight, tried)).view(self._groups.shape)
            errors[number] = (self._weighing() * (values - self._groups).square()).sum(-1)
        best = errors.min(0, keepdim=True).indices
        return scales.gather(0, best)[0], offsets.gather(0, best)[0]

    def _run(self, kernel: Kernel, *arguments: object) -> None:
        """Tensors among `arguments` are [candidates, rows, groups]. The kernel may change them."""
        count, emphasis = len(self._importance), np.float32(self._emphasis)
        importance = self._importance[torch.arange(count + LANES, device="cpu") % count]
        constants = importance.T.contiguous().numpy(), emphasis, table_of(self._grid.levels)

        def run(rows: slice) -> None:
            own = [
                a[:, rows].flatten(1).contiguous() if isinstance(a, Tensor) else a
                for a in arguments
            ]
            arrays = (item.numpy() if isinstance(item, Tensor) else item for item in own)
            kernel(rounding.raw_bits(self._groups[rows].flatten(0, 1)), *constants, *arrays)
            for whole, part in zip(arguments, own, strict=True):
                if isinstance(whole, Tensor) and isinstance(part, Tensor) and len(whole) > 1:
                    whole[:, rows] = part.view(len(whole), -1, count)

        in_slices(len(self._weight), max(_SLICE // self._weight.shape[1], 1), run)

    def _weighing(self) -> Tensor:
        sizes = self._groups.abs() * (self._groups.square().mean(-1, keepdim=True) + 1e-30).rsqrt()
        return self._importance * (1 + self._emphasis * sizes)

    def _ideal_in_torch(self, start: Scales, tried: list[list[float]]) -> Scales:
        grid, groups, weigh = self._grid, self._groups, self._weighing()
        table, total = groups.new_tensor(grid.levels), reciprocal(weigh.sum(-1))

        def mean(values: Tensor) -> Tensor:
            return (weigh * values).sum(-1) * total

        scales, offsets, centre = start.values, start.offsets, mean(groups)
        best = torch.full_like(scales, -torch.inf if grid.caps_offsets else 0)
        for ratio, steps in tried:
            moved = None if start.offsets is None else start.offsets + start.values * steps
            codes = grid.round_on(self._weight, Scales(start.values * ratio, offsets=moved)).codes
            levels = table[codes.int()].view(groups.shape)
            centred = levels if offsets is None else levels - mean(levels)[..., None]
            along, spread = mean(centred * groups), mean(centred * centred)
            refit = along * reciprocal(spread)
            varied = spread > 1e-5 * (across := mean(levels * levels))
            gain = torch.where(varied, along * refit, -torch.inf)
            fitted = torch.where(varied, centre - refit * mean(levels), centre)
            if grid.caps_offsets:
                above, moment = fitted > 0, mean(levels * groups)
                refit = torch.where(above, moment / across, refit)
                gain = torch.where(above, moment * refit - centre * centre, gain)
                fitted = fitted.clamp(max=0)
            better = gain > best
            scales, best = torch.where(better, refit, scales), torch.where(better, gain, best)
            if offsets is not None:
                offsets = torch.where(better, fitted, offsets)
        return Scales(scales, offsets=offsets)
