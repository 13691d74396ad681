"""The codes, scales and offsets that the solver improves, as [layers x inputs, outputs]."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property, partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import torch
from torch import Tensor

from bitkiln.numerics import rounding
from bitkiln.numerics.feedback.groups import Turn, round_group
from bitkiln.numerics.grid import Grid, Rounded, Scales, reciprocal
from bitkiln.numerics.jit import in_slices
from bitkiln.numerics.levels import table_of
from bitkiln.numerics.matmul import add_product
from bitkiln.numerics.solver import gpu, kernels
from bitkiln.numerics.solver.scale_search import candidates
from bitkiln.numerics.two_level import TwoLevelGrid

_TURN = 64


def panel_size(like: Tensor) -> int:
    """How many columns share one product with all the others."""
    return 512 if rounding.fused(like) else gpu.PANEL


class Solution:
    """For weights side by side whose grids differ in nothing but how they store scales.

    They are listed layer by layer. `pruned` marks the weights that must stay zero.
    """

    def __init__(
        self, grids: Sequence[Grid], scales: Sequence[Scales], pruned: Tensor, layers: int = 1
    ) -> None:
        self._ends = list(accumulate((len(scale.values) for scale in scales), initial=0))
        if layers > 1 and isinstance(grids[0], TwoLevelGrid):
            # Such grids hold nothing of their weight, so all scales are rounded in the same steps.
            grids, scales = grids[:1], [Scales.joined(scales)]
        self.grid, self._grids, self._layers = grids[0], grids, layers
        self.codes = torch.zeros_like(pruned, dtype=torch.uint8)
        self._sizes = [len(scale.values) for scale in scales]
        self._take(scales)
        self._levels = self.scales.new_tensor(self.grid.levels)
        self._pruned = pruned

    def rescale(self, scales: Tensor, offsets: Tensor | None) -> None:
        """Take ideal ones [groups, outputs], rounded to what the files hold."""
        shifts = [None] * len(self._sizes) if offsets is None else self._split(offsets)
        rows = zip(self._grids, self._stored, self._split(scales), shifts, strict=True)
        self._take(
            [
                grid.store_in(old, new, shift)
                if isinstance(grid, TwoLevelGrid)
                else grid.store(new, shift)
                for grid, old, new, shift in rows
            ]
        )

    def of_outputs(self, outputs: Tensor) -> "Solution":
        """A copy of some outputs, which can be rounded but not rescaled."""
        part = copy(self)
        part.codes, part._pruned = self.codes[:, outputs], self._pruned[:, outputs]
        part.scales, part._factors = self.scales[:, outputs], self._factors[:, outputs]
        part.offsets = None if self.offsets is None else self.offsets[:, outputs]
        if isinstance(self.grid, TwoLevelGrid):
            part._unit_pairs = self._unit_pairs[..., outputs]
        return part

    def put_outputs(self, outputs: Tensor, part: "Solution") -> None:
        """Take back what `of_outputs` gave. If it chose steps, call `rescale` after the last."""
        self.codes[:, outputs], self.scales[:, outputs] = part.codes, part.scales
        if self.offsets is not None and part.offsets is not None:
            self.offsets[:, outputs] = part.offsets

    def units(self) -> list[Tensor]:
        """On a two-level grid, what one step adds to each scale, and to each offset if any."""
        if not isinstance(self.grid, TwoLevelGrid):
            return []
        sides = zip(*map(self.grid.units, self._stored), strict=True)
        return [self._join(side) for side in sides if side[0] is not None]

    def round_in_turn(
        self, columns: Tensor, aims: Tensor, base: Tensor, coupling: Tensor
    ) -> Tensor:
        """Round each layer's `columns` in turn, and give how far they fall short of `base`.

        A column's aim first moves by `coupling` times the shortfalls of those before it. Uses up
        `aims` and `base`.
        """
        groups = columns // self.grid.group
        scales, factors = self.scales[groups], self._factors[groups].mul_(~self._pruned[columns])
        shortfalls, codes = base, torch.empty_like(base, dtype=torch.uint8)
        if self.offsets is not None:
            aims -= (offsets := self.offsets[groups])
            shortfalls -= offsets
        size = gpu.PANEL if gpu.takes(aims) else _TURN
        for start in range(0, columns.shape[1], size):
            turn = slice(start, start + size)
            add_product(aims[:, turn], coupling[:, turn, :start], shortfalls[:, :start])
            parts = (part[:, turn] for part in (aims, scales, factors, shortfalls, codes))
            self._round(coupling[:, turn, turn], *parts)
        self.codes[columns] = codes
        return shortfalls

    def round_groups(
        self,
        columns: Tensor,
        aims: Tensor,
        base: Tensor,
        coupling: Tensor,
        importance: Tensor,
    ) -> Tensor:
        """As `round_in_turn`, for whole groups of a two-level grid, which choose their steps too.

        Call `rescale` with the new scales and offsets after the last.
        """
        grid, size = self.grid, self.grid.group
        assert isinstance(grid, TwoLevelGrid)
        groups, live = columns[:, ::size] // size, ~self._pruned[columns]
        codes, units = torch.empty_like(base, dtype=torch.uint8), self._unit_pairs[groups]
        chosen = torch.empty_like(units)
        for group, start in enumerate(range(0, columns.shape[1], size)):
            rows = slice(start, start + size)
            add_product(aims[:, rows], coupling[:, rows, :start], base[:, :start])
            parts = (part[:, rows] for part in (aims, live, base, codes))
            turn = Turn._make([*parts, units[:, group], chosen[:, group]])
            round_group(grid, self._candidates, coupling[:, rows, rows], importance[:, rows], turn)
        self.codes[columns], self.scales[groups] = codes, chosen[:, :, 0]
        if self.offsets is not None:
            self.offsets[groups] = chosen[:, :, 1]
        return base

    @cached_property
    def _unit_pairs(self) -> Tensor:
        return torch.stack([*self.units(), torch.zeros_like(self.scales)][:2], 1)

    @cached_property
    def _candidates(self) -> Tensor:
        return self.scales.new_tensor(candidates(self.grid, quick=False))

    def _round(
        self,
        coupling: Tensor,
        aims: Tensor,
        scales: Tensor,
        factors: Tensor,
        shortfalls: Tensor,
        codes: Tensor,
    ) -> None:
        if gpu.takes(aims):
            gpu.round_in_turn(self.grid.levels, coupling, aims, scales, factors, shortfalls, codes)
            return
        if rounding.fused(aims):
            table, size = table_of(self.grid.levels), aims.shape[2]
            for layer in zip(
                aims, coupling.contiguous(), scales, factors, shortfalls, codes, strict=True
            ):
                arrays = [tensor.numpy() for tensor in layer]
                in_slices(size, 1024, partial(_round_outputs, table, arrays))
            return
        for row in range(aims.shape[1]):
            aim = aims[:, row] + (coupling[:, row, None, :row] @ shortfalls[:, :row])[:, 0]
            codes[:, row] = picked = rounding.nearest_codes(aim * factors[:, row], self.grid.levels)
            shortfalls[:, row] -= self._levels[picked] * scales[:, row]

    def levels(self, columns: slice | Tensor) -> Tensor:
        codes = self.codes[columns]
        return self._levels.index_select(0, codes.int().view(-1)).view(codes.shape)

    def values(self) -> Tensor:
        values = self.levels(slice(None)).view(len(self.scales), self.grid.group, -1)
        values.mul_(self.scales[:, None])
        if self.offsets is not None:
            values.add_(self.offsets[:, None])
        return values.view(self.codes.shape)

    def errors(self, target: Tensor) -> Tensor:
        return torch.sub(target, values := self.values(), out=values)

    def results(self) -> list[Rounded]:
        found = list(map(Rounded, self._split(self.codes), self._stored))
        if len(found) == len(self._ends) - 1:
            return found
        spans = starmap(slice, pairwise(self._ends))
        return [Rounded(found[0].codes[rows], found[0].scales.rows(rows)) for rows in spans]

    def _take(self, scales: Sequence[Scales]) -> None:
        self._stored = scales
        self.scales = self._join([scale.values for scale in scales])
        offsets = [scale.offsets for scale in scales if scale.offsets is not None]
        self.offsets = self._join(offsets) if offsets else None
        self._factors = reciprocal(self.scales)

    def _join(self, pieces: Sequence[Tensor]) -> Tensor:
        """From one [outputs, n] for each weight to [layers x n, outputs]. `_split` goes back."""
        by_layer: Tensor = torch.cat(list(pieces)).unflatten(0, (self._layers, -1))
        return by_layer.mT.flatten(0, 1).contiguous()

    def _split(self, joined: Tensor) -> list[Tensor]:
        by_output = joined.unflatten(0, (self._layers, -1)).mT.flatten(0, 1)
        return [piece.contiguous() for piece in by_output.split(self._sizes)]


def _round_outputs(table: object, arrays: Sequence[Any], outputs: slice) -> None:
    stop = min(outputs.stop, arrays[0].shape[1])
    kernels.round_in_turn(outputs.start, stop, *arrays[:4], table, *arrays[4:])
