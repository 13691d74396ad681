"""Grids whose scales and offsets are whole multiples of units that a block of groups shares."""

from collections.abc import Iterable

import torch
from torch import Tensor

from bitkiln.numerics.grid import Grid, Scales, cast_scales, reciprocal


class TwoLevelGrid(Grid):
    """A scale is its block's fp16 unit times one of `steps`, and an offset minus another such.

    Steps below zero make scales signed. `store` gives `unit` and `steps`, and with offsets
    `offset_unit` and `offset_steps`.
    """

    def __init__(
        self, levels: Iterable[float], group: int, block: int, steps: range, has_offsets: bool
    ) -> None:
        super().__init__(levels, group, torch.float32, signed=steps[0] < 0, has_offsets=has_offsets)
        self.steps, self.groups_per_block = steps, block // group
        self.caps_offsets = has_offsets

    def store(self, scales: Tensor, offsets: Tensor | None = None) -> Scales:
        units = {"unit": self._unit(scales)}
        if offsets is not None:
            units["offset_unit"] = self._unit((-offsets).clamp(min=0))
        return self.store_in(Scales(scales, units), scales, offsets)

    def store_in(self, earlier: Scales, scales: Tensor, offsets: Tensor | None) -> Scales:
        """As `store`, keeping the units of `earlier`."""
        stored, (unit, offset_unit) = dict(earlier.stored), self.units(earlier)
        stored["steps"] = steps = self.nearest_steps(scales, unit)
        if offsets is not None and offset_unit is not None:
            stored["offset_steps"] = self.nearest_steps(offsets, offset_unit)
            offsets = stored["offset_steps"] * offset_unit
        return Scales(steps * unit, stored, offsets)

    def units(self, scales: Scales) -> tuple[Tensor, Tensor | None]:
        """What one step adds to each group's scale, and to its offset."""

        def spread(name: str) -> Tensor:
            return scales.stored[name].float().repeat_interleave(self.groups_per_block, 1)

        return spread("unit"), -spread("offset_unit") if self.has_offsets else None

    def nearest_steps(self, values: Tensor, unit: Tensor) -> Tensor:
        return (values * reciprocal(unit)).round_().clamp_(self.steps[0], self.steps[-1])

    def _unit(self, values: Tensor) -> Tensor:
        blocks = values.view(len(values), -1, self.groups_per_block)
        low, high = blocks.amin(2), blocks.amax(2)
        peaks = torch.where(high > -low, high, low) if self.signed else high
        return cast_scales(peaks / self.steps[0 if self.signed else -1], torch.float16)
