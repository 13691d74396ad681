"""What a grid is given to round, and to refit. Matrices are [layers, columns, outputs]."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class GroupScales:
    """The scales of whole weights, each as [layers x groups, outputs]."""

    values: Tensor
    inverses: Tensor
    offsets: Tensor | None
    units: Tensor | None
    """[.., 2, outputs]: what one step adds to the scale and to the offset, if they have steps."""

    def of_outputs(self, outputs: Tensor) -> "GroupScales":
        offsets, units = (t if t is None else t[..., outputs] for t in (self.offsets, self.units))
        return GroupScales(self.values[:, outputs], self.inverses[:, outputs], offsets, units)


@dataclass(frozen=True)
class Panel:
    """Columns to round in order. Column i aims at aims[i] + coupling[i, :i] @ residuals[:i]."""

    aims: Tensor
    """Overwritten."""
    coupling: Tensor
    """[layers, columns, columns]."""
    residuals: Tensor
    """Values from which each column's rounded values are subtracted, in place."""
    codes: Tensor
    """Filled."""
    live: Tensor
    """False where a weight must stay zero."""
    columns: Tensor
    """[layers, columns]: their numbers in the weights."""
    groups: Tensor
    """[layers, columns]: each column's row in `scales`."""
    scales: GroupScales
    importance: Tensor | None
    """[layers, columns]: the cost of a squared error. If given, the grid may change `scales`."""


@dataclass(frozen=True)
class Fit:
    """For refitting scales to fixed codes. Each tensor is [layers, groups, outputs].

    A group's error is least after one step of its scale and one shift of its values. Other moves s
    and t add curvature x (s - step)² + total x (t - shift)².
    """

    scales: Tensor
    offsets: Tensor | None
    units: list[Tensor]
    """The scales' and the offsets', if they have steps."""
    levels: Tensor
    """[layers, inputs, outputs], minus `mean`."""
    mean: Tensor
    """The offset absorbs the levels' mean, so that step and shift are fitted independently."""
    curvature: Tensor
    total: Tensor
