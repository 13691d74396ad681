"""The codes, scales and offsets that the solver improves, as [inputs, outputs]."""

from collections.abc import Sequence
from copy import copy

import torch
from torch import Tensor

from bitkiln.numerics import rounding
from bitkiln.numerics.grid import Grid, Rounded, Scales, reciprocal
from bitkiln.numerics.jit import in_slices
from bitkiln.numerics.levels import table_of
from bitkiln.numerics.solver import kernels
from bitkiln.numerics.two_level import TwoLevelGrid


class Solution:
    """For weights side by side whose grids differ in nothing but how they store scales.

    `pruned` marks the weights that must stay zero.
    """

    def __init__(self, grids: Sequence[Grid], scales: Sequence[Scales], pruned: Tensor) -> None:
        self.grid, self._grids = grids[0], grids
        self.codes = torch.zeros_like(pruned, dtype=torch.uint8)
        self._sizes = [len(scale.values) for scale in scales]
        self._take(scales)
        self._levels = self.scales.new_tensor(self.grid.levels)
        self._pruned = pruned

    def rescale(self, scales: Tensor, offsets: Tensor | None) -> None:
        """Take ideal ones [groups, outputs], rounded to what the files hold."""

        def split(values: Tensor) -> list[Tensor]:
            return [piece.contiguous() for piece in values.T.split(self._sizes)]

        shifts = [None] * len(self._sizes) if offsets is None else split(offsets)
        rows = zip(self._grids, self._stored, split(scales), shifts, strict=True)
        self._take(
            [
                grid.store_in(old, new, shift)
                if isinstance(grid, TwoLevelGrid)
                else grid.store(new, shift)
                for grid, old, new, shift in rows
            ]
        )

    def of_outputs(self, outputs: Tensor) -> "Solution":
        """A copy of some outputs, whose codes can be chosen again but whose scales cannot."""
        part = copy(self)
        part.codes, part._pruned = self.codes[:, outputs], self._pruned[:, outputs]
        part.scales, part._factors = self.scales[:, outputs], self._factors[:, outputs]
        part.offsets = None if self.offsets is None else self.offsets[:, outputs]
        return part

    def units(self) -> list[Tensor]:
        """On a two-level grid, what one step adds to each scale, and to each offset if any."""
        if not isinstance(self.grid, TwoLevelGrid):
            return []
        sides = zip(*map(self.grid.units, self._stored), strict=True)
        return [torch.cat(side).T.contiguous() for side in sides if side[0] is not None]

    def round_in_turn(
        self, columns: Tensor, aims: Tensor, base: Tensor, coupling: Tensor
    ) -> Tensor:
        """Round `columns` one after another, and return how far each falls short of `base`.

        A column's aim first moves by `coupling` times the shortfalls of those before it.
        """
        groups = columns // self.grid.group
        scales, factors = self.scales[groups], self._factors[groups] * ~self._pruned[columns]
        shortfalls, codes = base.clone(), torch.empty_like(base, dtype=torch.uint8)
        if self.offsets is not None:
            aims -= (offsets := self.offsets[groups])
            shortfalls -= offsets
        if rounding.fused(base):
            given = [tensor.contiguous().numpy() for tensor in (aims, coupling, scales, factors)]
            rest = (*given, table_of(self.grid.levels), shortfalls.numpy(), codes.numpy())
            size = base.shape[1]
            in_slices(
                size, 1024, lambda s: kernels.round_in_turn(s.start, min(s.stop, size), *rest)
            )
        else:
            for row in range(len(base)):
                aim = aims[row] + coupling[row, :row] @ shortfalls[:row]
                codes[row] = picked = rounding.nearest_codes(aim * factors[row], self.grid.levels)
                shortfalls[row] -= self._levels[picked] * scales[row]
        self.codes[columns] = codes
        return shortfalls

    def levels(self, columns: slice | Tensor) -> Tensor:
        codes = self.codes[columns]
        return self._levels.index_select(0, codes.int().view(-1)).view(codes.shape)

    def values(self) -> Tensor:
        values = self.levels(slice(None)).view(len(self.scales), self.grid.group, -1)
        values.mul_(self.scales[:, None])
        if self.offsets is not None:
            values.add_(self.offsets[:, None])
        return values.view(self.codes.shape)

    def results(self) -> list[Rounded]:
        pairs = zip(self.codes.T.split(self._sizes), self._stored, strict=True)
        return [Rounded(codes.contiguous(), scales) for codes, scales in pairs]

    def _take(self, scales: Sequence[Scales]) -> None:
        self._stored = scales
        self.scales = torch.cat([scale.values for scale in scales]).T.contiguous()
        offsets = [scale.offsets for scale in scales if scale.offsets is not None]
        self.offsets = torch.cat(offsets).T.contiguous() if offsets else None
        self._factors = reciprocal(self.scales)
