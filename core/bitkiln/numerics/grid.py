"""A grid is the set of values that a tensor type can store: level x scale + offset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bitkiln.numerics import rounding

ANCHORS = (0, 0.5, 1)
"""A grid with offsets that shrinks keeps its lowest, its middle or its highest value in place."""

HALF_STEP = 2.0**-24
"""The smallest fp16 number, and the distance between its subnormal ones."""
COARSE_SCALE = 16 * HALF_STEP
"""Below this, fp16 has under five significant bits."""
ROUND_UP = 15 / 32 * HALF_STEP
"""Adding this before rounding to nearest rounds up, unless a refit has barely moved the scale."""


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

    ratios: tuple[float, float] = (0.82, 1.12)
    """The multiples of the plain scale that are worth searching."""
    quick_ratios: tuple[float, ...] = ()
    """Those that a quick search tries, if not an even spread of `ratios`."""
    quick_anchors: tuple[float, ...] = ANCHORS
    emphasis = 0.0
    """A quick search counts a weight w as 1 + emphasis x |w| / RMS."""
    caps_offsets = False
    """Whether the file cannot store an offset above zero."""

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

    def store(self, scales: Tensor, offsets: Tensor | None = None) -> Scales:
        """Round ideal scales and offsets [rows, groups] to what the file can hold."""
        return store_as(self.dtype, cast_scales(scales, self.dtype), offsets)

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

    def round_on(self, weight: Tensor, scales: Scales) -> Rounded:
        offsets = None if scales.offsets is None else scales.offsets.reshape(-1)
        factors = reciprocal(scales.values).reshape(-1)
        codes = rounding.codes(weight.reshape(-1, self.group), factors, self.levels, offsets)
        return Rounded(codes.view(weight.shape), scales)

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


def reciprocal(scales: Tensor) -> Tensor:
    """Zero for a zero scale, so that an empty group rounds to zeros and not to NaN."""
    return scales.reciprocal().nan_to_num_(0, 0, 0)


def _divide(values: Tensor, number: float) -> Tensor:
    # Given a plain number, a GPU multiplies by its reciprocal, which changes the last bit.
    return values / values.new_tensor(number)
