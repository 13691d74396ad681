"""How much of an adapter's change to the weights is still there once they are rounded."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bitkiln.records.survival import Survival

_COLUMNS = 32


def sampled_columns(width: int) -> Tensor:
    """The columns of a matrix that are measured."""
    count = min(width, _COLUMNS)
    return torch.arange(count, device="cpu") * width // count


@dataclass
class SurvivalTally:
    """Sums for projecting the written change onto the intended one."""

    matrices: int = 0
    change: float = 0
    lost: float = 0
    variance: float = 0

    def add(self, base: Tensor, merged: Tensor, written: Tensor) -> None:
        base, merged, written = (values.double().flatten() for values in (base, merged, written))
        change = merged - base
        # Rounding shrinks a whole matrix a little, which says nothing about the adapter.
        change -= base * (change @ base / (base @ base).clamp(min=1e-300))
        losses = (merged - written) * change
        self.merge(SurvivalTally(1, *map(float, (change @ change, losses.sum(), losses @ losses))))

    def merge(self, other: "SurvivalTally") -> None:
        self.matrices += other.matrices
        self.change += other.change
        self.lost += other.lost
        self.variance += other.variance

    def result(self) -> Survival | None:
        """None if the adapter changes nothing."""
        if not self.change:
            return None
        share, error = 1 - self.lost / self.change, math.sqrt(self.variance) / self.change
        return Survival(share=round(share, 4), error=round(error, 4))
