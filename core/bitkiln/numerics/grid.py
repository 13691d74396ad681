"""A grid says which values a format can store: a level times its group's scale."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from bitkiln.numerics import rounding


@dataclass(frozen=True)
class Scales:
    values: Tensor
    """[rows, groups] in fp32, as a loader will restore them."""
    stored: dict[str, Tensor]
    """The tensors that a file holds for them, by the format's own names."""


@dataclass(frozen=True)
class Rounded:
    codes: Tensor
    """[rows, columns] of uint8 indices into the grid's levels."""
    scales: Scales


class Grid(ABC):
    levels: tuple[float, ...]
    """The value of each code. Solvers take grids of 16 ascending levels."""
    group: int
    dtype: torch.dtype
    """What a loader rounds each restored weight to."""
    reach: float = 1.0
    """The level that plain rounding gives to a group's largest magnitude."""
    ratios: tuple[float, float] = (0.82, 1.12)
    """The multiples of the plain scale that are worth searching."""

    @abstractmethod
    def store(self, scales: Tensor) -> Scales:
        """Round ideal scales [rows, groups] to what the file can hold."""

    def plain_scales(self, weight: Tensor) -> Tensor:
        return rounding.absmax(weight.reshape(-1, self.group)).view(len(weight), -1) / self.reach

    def codes(self, groups: Tensor, factors: Tensor) -> Tensor:
        return rounding.table_codes(groups, factors, self.levels)

    def nearest(self, weight: Tensor) -> Rounded:
        return self.round_on(weight, self.store(self.plain_scales(weight)))

    def round_on(self, weight: Tensor, scales: Scales) -> Rounded:
        codes = self.codes(weight.reshape(-1, self.group), reciprocal(scales.values).view(-1))
        return Rounded(codes.view(weight.shape), scales)

    def values(self, rounded: Rounded) -> Tensor:
        """The dense fp32 weight that a loader will compute with."""
        scales = rounded.scales.values
        levels = scales.new_tensor(self.levels)[rounded.codes.int()]
        scaled = levels.view(*scales.shape, -1) * scales[..., None]
        return scaled.view(rounded.codes.shape).to(self.dtype).float()


def reciprocal(scales: Tensor) -> Tensor:
    """Zero for a zero scale, so that an empty group rounds to zeros and not to NaN."""
    return torch.where(scales.abs() > 1e-38, 1 / scales, 0)
