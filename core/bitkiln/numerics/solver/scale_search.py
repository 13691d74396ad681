"""Choosing each group's scale and offset for the least weighted error."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import gpu, rounding
from bitkiln.numerics.grid import Grid, Rounded, Scales
from bitkiln.numerics.jit import Kernel, in_slices
from bitkiln.numerics.levels import table_of
from bitkiln.numerics.rounding import reciprocal
from bitkiln.numerics.simd import LANES
from bitkiln.numerics.solver import kernels

_SLICE = 1 << 21


def search_scales(
    weight: Tensor, importance: Tensor, grid: Grid, quick: bool = False, final: bool = True
) -> Scales:
    """Stored scales for a weight. `importance` weighs its columns.

    A `quick` search replaces plain rounding: it tries less, and has the grid's emphasis. Unless the
    scales are `final`, their `neighbours` are not tried.
    """
    if own := grid.searched(weight, importance, final and not quick):
        return own
    search = _Search(weight, importance, grid, grid.emphasis * quick)
    found = search.ideal(grid.candidates(quick))
    stored = grid.store(found.values, found.offsets)
    # The nearest storable scale is not always the best, since the codes change with it.
    if not final or not (neighbours := grid.neighbours(stored, quick)):
        return stored
    scales, offsets = search.best_of(*neighbours)
    return grid.store_again(stored, scales, offsets if grid.has_offsets else None)


def round_with_search(weight: Tensor, grid: Grid, quick: bool = False) -> Rounded:
    """Round a weight that has no statistics, on searched scales."""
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


class _Search:
    def __init__(self, weight: Tensor, importance: Tensor, grid: Grid, emphasis: float) -> None:
        weight = weight if rounding.fused(weight) else weight.float()
        self._weight, self._grid, self._emphasis = weight.contiguous(), grid, emphasis
        self._importance = importance.contiguous().view(-1, grid.group)
        self._groups = self._weight.view(len(weight), -1, grid.group)

    def ideal(self, tried: np.ndarray) -> Scales:
        found = self._grid.plain_scales(self._weight)
        if gpu.takes(self._weight) and self._grid.group <= gpu.LARGEST_SEARCHED_GROUP:
            given = self._weight, self._importance, self._emphasis, found.values, found.offsets
            scales, offsets = gpu.search_groups(self._grid.spec, *given, tried)
            return Scales(scales, offsets=offsets)
        if not rounding.fused(self._weight):
            return self._ideal_in_torch(found, tried.tolist())
        offsets = None if found.offsets is None else found.offsets[None]
        self._run(
            kernels.search_groups, tried, self._grid.caps_offsets, found.values[None], offsets
        )
        return found

    def best_of(self, scales: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        errors, grid = torch.empty_like(scales), self._grid
        if rounding.fused(scales):
            self._run(kernels.rounding_errors, scales, offsets, errors)
        else:
            for error, scale, offset in zip(errors, scales, offsets, strict=True):
                values = grid.values(grid.round_on(self._weight, Scales(scale, offsets=offset)))
                missed = values.view(self._groups.shape) - self._groups
                error.copy_((self._weighing() * missed.square()).sum(-1))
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
            kernel(rounding.raw_bits(self._groups[rows].flatten(0, 1)), constants, *arrays)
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
