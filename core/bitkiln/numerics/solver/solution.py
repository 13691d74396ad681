"""The codes, scales and offsets that the solver improves, as [layers x inputs, outputs]."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor

from bitkiln.numerics import gpu, rounding
from bitkiln.numerics.feedback.panel import GroupScales, Panel
from bitkiln.numerics.grid import Grid, Rounded, Scales
from bitkiln.numerics.rounding import reciprocal


def panel_size(like: Tensor) -> int:
    """How many columns are rounded between two updates of all the others."""
    return 512 if rounding.fused(like) else gpu.PANEL


class Solution:
    """For weights side by side, listed layer by layer, whose grids have the same `spec`.

    `pruned` marks the weights that must stay zero.
    """

    def __init__(
        self, grids: Sequence[Grid], scales: Sequence[Scales], pruned: Tensor, layers: int = 1
    ) -> None:
        self._ends = list(accumulate((len(scale.values) for scale in scales), initial=0))
        if layers > 1 and grids[0].stores_by_row:
            # One call then stores the scales of all layers.
            grids, scales = grids[:1], [Scales.joined(scales)]
        self.grid, self._grids, self._layers = grids[0], grids, layers
        self.codes, self._pruned = torch.zeros_like(pruned, dtype=torch.uint8), pruned
        self._sizes = [len(scale.values) for scale in scales]
        self._levels = scales[0].values.new_tensor(self.grid.levels)
        self.units = list(map(self._join, zip(*map(self.grid.units, scales), strict=True)))
        self._unit_pairs = None
        if self.units:
            self._unit_pairs = torch.stack([*self.units, torch.zeros_like(self.units[0])][:2], 1)
        self._take(scales)

    def rescale(self, scales: Tensor, offsets: Tensor | None) -> None:
        """Take ideal scales and offsets [groups, outputs], and round them as the files will."""
        shifts = [None] * len(self._sizes) if offsets is None else self._split(offsets)
        rows = zip(self._grids, self._stored, self._split(scales), shifts, strict=True)
        self._take([grid.store_again(old, new, shift) for grid, old, new, shift in rows])

    def of_outputs(self, outputs: Tensor) -> "Solution":
        """A copy of some outputs, which can be rounded but not rescaled."""
        part = copy(self)
        part.codes, part._pruned = self.codes[:, outputs], self._pruned[:, outputs]
        part.scales = self.scales.of_outputs(outputs)
        return part

    def put_outputs(self, outputs: Tensor, part: "Solution") -> None:
        """Take back what `of_outputs` gave. If its scales changed, `rescale` after the last."""
        self.codes[:, outputs], self.scales.values[:, outputs] = part.codes, part.scales.values
        if self.scales.offsets is not None and part.scales.offsets is not None:
            self.scales.offsets[:, outputs] = part.scales.offsets

    def round(
        self,
        columns: Tensor,
        aims: Tensor,
        exact: Tensor,
        coupling: Tensor,
        importance: Tensor | None = None,
    ) -> Tensor:
        """Round each layer's `columns` as a `Panel`, and turn `exact` into the rounding residual.

        With `importance` the grid may change scales, so call `rescale` after the last panel.
        """
        codes, groups = torch.empty_like(exact, dtype=torch.uint8), columns // self.grid.group
        live = ~self._pruned[columns]
        panel = Panel(aims, coupling, exact, codes, live, columns, groups, self.scales, importance)
        self.grid.round_panel(panel)
        self.codes[columns] = codes
        return exact

    def levels(self) -> Tensor:
        return self._levels.index_select(0, self.codes.int().view(-1)).view(self.codes.shape)

    def values(self) -> Tensor:
        values = self.levels().view(len(self.scales.values), self.grid.group, -1)
        values.mul_(self.scales.values[:, None])
        if self.scales.offsets is not None:
            values.add_(self.scales.offsets[:, None])
        return values.view(self.codes.shape)

    def errors(self, target: Tensor) -> Tensor:
        return torch.sub(target, values := self.values(), out=values)

    def results(self) -> list[Rounded]:
        found = list(map(Rounded, self._split(self.codes), self._stored))
        if len(found) == len(self._ends) - 1:
            return found
        spans = starmap(slice, pairwise(self._ends))
        return [Rounded(found[0].codes[rows], found[0].scales.rows(rows)) for rows in spans]

    def _take(self, stored: Sequence[Scales]) -> None:
        self._stored, values = stored, self._join([scale.values for scale in stored])
        offsets = [scale.offsets for scale in stored if scale.offsets is not None]
        joined = self._join(offsets) if offsets else None
        self.scales = GroupScales(values, reciprocal(values), joined, self._unit_pairs)

    def _join(self, pieces: Sequence[Tensor]) -> Tensor:
        """From one [outputs, n] for each weight to [layers x n, outputs]. `_split` goes back."""
        by_layer: Tensor = torch.cat(list(pieces)).unflatten(0, (self._layers, -1))
        return by_layer.mT.flatten(0, 1).contiguous()

    def _split(self, joined: Tensor) -> list[Tensor]:
        by_output = joined.unflatten(0, (self._layers, -1)).mT.flatten(0, 1)
        return [piece.contiguous() for piece in by_output.split(self._sizes)]
