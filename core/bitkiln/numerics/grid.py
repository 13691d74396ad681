"""A grid is the set of values that a tensor type can store: level x scale + offset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import rounding
from bitkiln.numerics.feedback.columns import round_columns
from bitkiln.numerics.feedback.panel import Fit, Panel
from bitkiln.numerics.levels import GridSpec
from bitkiln.numerics.rounding import reciprocal

ANCHORS = (0, 0.5, 1)
"""Where a group's range stays fixed as its scale shrinks: at its bottom, middle or top."""
_CANDIDATES, _QUICK_CANDIDATES = 16, 5

HALF_STEP = 2.0**-24
"""The smallest fp16 number, and the distance between its subnormal ones."""
COARSE_SCALE = 16 * HALF_STEP
"""Below this, fp16 has under five significant bits."""
ROUND_UP = 15 / 32 * HALF_STEP
"""Adding this before rounding to nearest rounds up, except within 1/32 of a step."""


@dataclass(frozen=True)
class Scales:
    values: Tensor
    """[rows, groups] in fp32, as a loader will restore them."""
    stored: dict[str, Tensor] = field(default_factory=dict)
    """The tensors that a file holds for them, by the codec's own names."""
    offsets: Tensor | None = None
    """Like `values`, on a grid that has offsets."""

    @staticmethod
    def joined(parts: "Sequence[Scales]") -> "Scales":
        """For scales that are stored row by row. `rows` takes them apart again."""
        stored = {name: torch.cat([one.stored[name] for one in parts]) for name in parts[0].stored}
        offsets = [one.offsets for one in parts if one.offsets is not None]
        values = torch.cat([one.values for one in parts])
        return Scales(values, stored, torch.cat(offsets) if offsets else None)

    def rows(self, chosen: slice | Tensor) -> "Scales":
        stored = {name: tensor[chosen] for name, tensor in self.stored.items()}
        return Scales(
            self.values[chosen], stored, None if self.offsets is None else self.offsets[chosen]
        )


@dataclass(frozen=True)
class Rounded:
    codes: Tensor
    """[rows, columns] of uint8 indices into the grid's levels."""
    scales: Scales


class Grid:
    """Each `group` of weights along a row shares a scale, and with `has_offsets` an offset.

    `levels` are 2 to 256 ascending values. `dtype` is what a loader rounds each weight to.
    `signed` says that a scale may be negative.
    """

    name = ""
    """Tells apart grids that have the same `spec`."""
    ratios: tuple[float, float] = (0.82, 1.12)
    """The multiples of the plain scale that are worth searching."""
    quick_ratios: tuple[float, ...] = ()
    """The multiples that a quick search tries. By default, a few spread over `ratios`."""
    quick_anchors: tuple[float, ...] = ANCHORS
    emphasis = 0.0
    """A quick search counts a weight w as 1 + emphasis x |w| / RMS."""
    caps_offsets = False
    """Whether the file cannot store an offset above zero."""
    steps = range(1)
    """The multiples of its unit that a scale may be, on a grid that has `units`."""
    adjacent: tuple[int, ...] = ()
    """The sizes of the runs of columns that a panel must hold whole and side by side."""
    scales_with_feedback = False
    """Whether `round_panel` chooses the scales too, when the panel lets it."""
    stores_by_row = False
    """Whether `store` treats each row alone, so that several weights' scales may be joined."""
    sweeps = 2
    """How often the solver refits the scales and revisits the codes."""

    def __init__(
        self,
        levels: Iterable[float],
        group: int,
        dtype: torch.dtype,
        *,
        signed: bool = False,
        has_offsets: bool = False,
    ) -> None:
        self.levels = tuple(map(float, levels))
        self.group, self.dtype, self.signed, self.has_offsets = group, dtype, signed, has_offsets
        self.max_level = max(self.levels[::-1], key=abs) if signed else self.levels[-1]
        """The level that plain rounding gives to a group's largest magnitude."""

    @property
    def spec(self) -> GridSpec:
        """Weights whose grids have the same one are solved together."""
        return GridSpec(*(getattr(self, name) for name in GridSpec._fields))

    @property
    def coarse(self) -> bool:
        """Whether it has under four bits, where the least error leaves weights notably smaller."""
        return len(self.levels) <= 8

    def store(self, scales: Tensor, offsets: Tensor | None = None) -> Scales:
        """Round ideal scales and offsets [rows, groups] to what the file can hold."""
        return store_as(self.dtype, cast_scales(scales, self.dtype), offsets)

    def store_again(self, earlier: Scales, scales: Tensor, offsets: Tensor | None) -> Scales:
        """As `store`, keeping the `units` of `earlier`."""
        return self.store(scales, offsets)

    def stretched(self, scales: Scales, gains: Tensor) -> Scales:
        """The scales on which the same codes give `gains` [rows, 1] times the weights."""
        offsets = None if scales.offsets is None else scales.offsets * gains
        return self.store(scales.values * gains, offsets)

    def units(self, scales: Scales) -> list[Tensor]:
        """If scales are stored in steps, what one adds to each scale, and to each offset if any."""
        return []

    def neighbours(self, scales: Scales, quick: bool) -> tuple[Tensor, Tensor] | None:
        """Storable scales and offsets [candidates, rows, groups] near these, to try as well."""
        return None

    def candidates(self, quick: bool) -> np.ndarray:
        """For a search: multiples of the plain scale, each with the offset's move in scales."""
        low, high = self.levels[0], self.levels[-1]
        if not self.has_offsets:
            # With the other sign, the peak falls on the other end of the levels.
            lopsided = self.signed and low < 0 < high != -low
            signs = (1, min(low / high, high / low)) if lopsided else (1,)
            count = 2 * _QUICK_CANDIDATES if quick else _CANDIDATES
            ratios = np.linspace(*self.ratios, count, dtype=np.float32)
            return np.array([(sign * r, 0) for sign in signs for r in ratios], dtype=np.float32)
        ratios = np.linspace(*self.ratios, _QUICK_CANDIDATES if quick else _CANDIDATES, dtype="f")
        if quick and self.quick_ratios:
            ratios = np.array(self.quick_ratios, dtype=np.float32)
        anchors = self.quick_anchors if quick else ANCHORS
        pairs = [(r, (1 - r) * (low + (high - low) * place)) for r in ratios for place in anchors]
        return np.array(pairs, dtype=np.float32)

    def plain_scales(self, weight: Tensor) -> Scales:
        """Ideal scales that just span each group."""
        groups, shape = weight.reshape(-1, self.group), (len(weight), -1)
        if self.has_offsets:
            low, high = rounding.bounds(groups)
            low = low.clamp(max=0) if self.caps_offsets else low
            scales = _divide(high - low, self.levels[-1] - self.levels[0])
            offsets = low - scales * self.levels[0] if self.levels[0] else low
            return Scales(scales.view(shape), offsets=offsets.view(shape))
        peaks = rounding.signed_peaks(groups) if self.signed else rounding.absmax(groups)
        return Scales(_divide(peaks, self.max_level).view(shape))

    def nearest(self, weight: Tensor) -> Rounded:
        plain = self.plain_scales(weight)
        return self.round_on(weight, self.store(plain.values, plain.offsets))

    def searched(self, weight: Tensor, importance: Tensor, final: bool) -> Scales | None:
        """The result of a scale search, on a grid that has its own."""
        return None

    def round_on(self, weight: Tensor, scales: Scales, importance: Tensor | None = None) -> Rounded:
        """The columns' `importance` matters only where they are rounded together."""
        offsets = None if scales.offsets is None else scales.offsets.reshape(-1)
        factors = reciprocal(scales.values).reshape(-1)
        codes = rounding.codes(weight.reshape(-1, self.group), factors, self.levels, offsets)
        return Rounded(codes.view(weight.shape), scales)

    def round_panel(self, panel: Panel) -> None:
        """Round with error feedback. Here each weight takes its nearest level."""
        round_columns(self.levels, panel)

    def storable_move(
        self, fit: Fit, group: int, step: Tensor, shift: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The step and shift that a refit takes, given a group's unconstrained best ones."""
        least = -0.5 * fit.scales[:, group].abs()
        return step if self.signed else torch.maximum(step, least), shift

    def values(self, rounded: Rounded) -> Tensor:
        """The dense fp32 weight that a loader will compute with."""
        scales, offsets = rounded.scales.values, rounded.scales.offsets
        levels = scales.new_tensor(self.levels)[rounded.codes.int()]
        values = levels.view(*scales.shape, -1) * scales[..., None]
        if offsets is not None:
            values += offsets[..., None]
        return values.view(rounded.codes.shape).to(self.dtype).float()


def cast_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Coarse fp16 scales are rounded away from zero. Rounding down would clip or erase a group."""
    if dtype == torch.float16:
        raised = (scales.abs() + ROUND_UP).clamp_(min=HALF_STEP) * scales.sign()
        scales = torch.where(scales.abs() < COARSE_SCALE, raised, scales)
    return scales.to(dtype)


def store_as(dtype: torch.dtype, scales: Tensor, offsets: Tensor | None) -> Scales:
    stored = {"scales": scales.to(dtype)}
    if offsets is not None:
        stored["offsets"] = offsets.to(dtype)
        offsets = stored["offsets"].float()
    return Scales(stored["scales"].float(), stored, offsets)


def _divide(values: Tensor, number: float) -> Tensor:
    # Given a plain number, a GPU multiplies by its reciprocal, which changes the last bit.
    return values / values.new_tensor(number)
