"""Grids whose scales and offsets are whole multiples of units that a block of groups shares."""

from collections.abc import Iterable
from itertools import product

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics.feedback.groups import round_groups
from bitkiln.numerics.feedback.panel import Fit, Panel
from bitkiln.numerics.grid import Grid, Scales, cast_scales
from bitkiln.numerics.rounding import nearest_steps

_CANDIDATES = 64
_GOLDEN = (5**0.5 - 1) / 2


class TwoLevelGrid(Grid):
    """A scale is its block's fp16 unit times one of `steps`. So is an offset, with a minus sign.

    Steps below zero make scales signed. `store` gives `unit` and `steps`, and with offsets
    `offset_unit` and `offset_steps`.
    """

    scales_with_feedback = stores_by_row = True

    def __init__(
        self, levels: Iterable[float], group: int, block: int, steps: range, has_offsets: bool
    ) -> None:
        super().__init__(levels, group, torch.float32, signed=steps[0] < 0, has_offsets=has_offsets)
        self.steps, self.groups_per_block = steps, block // group
        self.caps_offsets, self.adjacent = has_offsets, (group,)
        # With scales chosen under feedback, a second sweep gains little, except at 2 bits.
        self.sweeps = 1 if len(self.levels) > 4 else 3

    def store(self, scales: Tensor, offsets: Tensor | None = None) -> Scales:
        units = {"unit": self._unit(scales)}
        if offsets is not None:
            units["offset_unit"] = self._unit((-offsets).clamp(min=0))
        return self.store_again(Scales(scales, units), scales, offsets)

    def store_again(self, earlier: Scales, scales: Tensor, offsets: Tensor | None) -> Scales:
        stored, units = dict(earlier.stored), self.units(earlier)
        stored["steps"] = nearest_steps(scales, units[0], self.steps)
        if offsets is not None:
            stored["offset_steps"] = nearest_steps(offsets, units[1], self.steps)
            offsets = stored["offset_steps"] * units[1]
        return Scales(stored["steps"] * units[0], stored, offsets)

    def stretched(self, scales: Scales, gains: Tensor) -> Scales:
        names = [name for name in scales.stored if name.endswith("unit")]
        units = {name: cast_scales(scales.stored[name] * gains, torch.float16) for name in names}
        offsets = None if scales.offsets is None else scales.offsets * gains
        return self.store_again(Scales(scales.values, units), scales.values * gains, offsets)

    def units(self, scales: Scales) -> list[Tensor]:
        def spread(name: str) -> Tensor:
            return scales.stored[name].float().repeat_interleave(self.groups_per_block, 1)

        return [spread("unit"), -spread("offset_unit")] if self.has_offsets else [spread("unit")]

    def neighbours(self, scales: Scales, quick: bool) -> tuple[Tensor, Tensor] | None:
        if quick and not self.has_offsets and len(self.steps) > 16:
            return None
        units, bounds = self.units(scales), (self.steps[0], self.steps[-1])
        pairs = list(product((0, -1, 1), (0, -1, 1) if self.has_offsets else (0,)))
        moves = units[0].new_tensor(pairs).T[..., None, None]
        values = (scales.stored["steps"] + moves[0]).clamp_(*bounds).mul_(units[0])
        if not self.has_offsets:
            return values, torch.zeros_like(values)
        return values, (scales.stored["offset_steps"] + moves[1]).clamp_(*bounds).mul_(units[1])

    def round_panel(self, panel: Panel) -> None:
        if panel.importance is None:
            super().round_panel(panel)
        else:
            round_groups(self.spec, panel.aims.new_tensor(self._under_feedback()), panel)

    def _under_feedback(self) -> np.ndarray:
        """With offsets: ratios that crowd toward the middle, and moves spread over one level.

        Nothing is refitted after these, so unlike the search's they must cover the plane evenly.
        """
        if not self.has_offsets:
            return self.candidates(quick=False)
        places = np.arcsin(np.linspace(-0.97, 0.97, _CANDIDATES))
        ratios = np.interp(places, places[[0, -1]], self.ratios)
        moves = np.arange(_CANDIDATES) * _GOLDEN % 1 - 0.5 + (1 - ratios) * self.levels[-1] / 2
        return np.stack([ratios, moves], 1).astype(np.float32)

    def storable_move(
        self, fit: Fit, group: int, step: Tensor, shift: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Not moving is among those tried, so no group gets worse."""
        scale, unit = fit.scales[:, group], fit.units[0][:, group]
        aims = scale + torch.stack([step, step - unit, step + unit])
        steps = nearest_steps(aims, unit, self.steps) * unit - scale
        steps = torch.cat([torch.zeros_like(steps[:1]), steps])
        shifts = torch.zeros_like(steps)
        if fit.offsets is not None:
            still, unit = fit.offsets[:, group] - fit.mean[:, group] * steps, fit.units[1][:, group]
            shifts = nearest_steps(still + shift, unit, self.steps) * unit - still
        errors = fit.curvature[:, group] * (steps - step) ** 2
        errors += fit.total[:, group] * (shifts - shift) ** 2
        best = errors.min(0, keepdim=True).indices
        return steps.gather(0, best)[0], shifts.gather(0, best)[0]

    def _unit(self, values: Tensor) -> Tensor:
        blocks = values.view(len(values), -1, self.groups_per_block)
        low, high = blocks.amin(2), blocks.amax(2)
        peaks = torch.where(high > -low, high, low) if self.signed else high
        return cast_scales(peaks / self.steps[0 if self.signed else -1], torch.float16)
