"""A Gram matrix as its diagonal plus a low-rank part, H = D + V Vᵀ, and its error feedback.

Nothing of size width x width is made. The columns that are rounded so far act on the rest only
through S = Vᵀ E, where E is their error. For a panel P, with M = I + Σ vᵀv / d over the columns
after it, the cost is that of C = D_P + V_P M⁻¹ V_Pᵀ around aims shifted by a multiple of S.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from bitkiln.numerics.matmul import linear
from bitkiln.numerics.solver.problem import UnusableStatistics, rounding_order

PANEL = 128
_RANK = 512
_TOKENS_PER_RANK = 8
_POWER_STEPS = 2
# Shares of the median input's energy, and of each input's own.
_DAMPING, _OWN_SHARE = 1.0, 0.02
# Above the error of an fp32 product's entries.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Feedback:
    """For one panel."""

    columns: Tensor
    coupling: Tensor
    """[columns, columns]: the share of each earlier column's error that a column takes on."""
    gain: Tensor
    """[columns, rank]: the shift of each column's aim, for each row of S."""
    factor: Tensor
    """[rank, columns]: the panel's rows of V, transposed."""
    importance: Tensor
    """What a column's error costs after the later ones have made up for it."""
    diagonal: Tensor
    """The panel's part of D."""


@dataclass(frozen=True)
class LowRankGram:
    diagonal: Tensor
    """Damped, and in units of the median input's energy."""
    factor: Tensor
    """[inputs, rank]."""

    @classmethod
    def of(cls, inputs: Tensor) -> "LowRankGram":
        """From fp32 `inputs` [tokens, width], which it overwrites.

        A rare token with a huge input counts in full. One layer makes its huge state and a later
        one takes it away, so an error of a few percent in either outweighs the state that is left.
        """
        energy = inputs.norm(dim=0).square()
        typical = torch.where(energy > 0, energy, torch.nan).nanmedian().item()
        if not (0 < typical < math.inf and energy.isfinite().all()):
            raise UnusableStatistics
        energy /= typical
        # The diagonal holds each input's size, so the rank is spent on their correlations.
        spread = (energy + _DAMPING).sqrt()
        inputs /= spread * math.sqrt(typical)
        rank = min(_RANK, len(inputs) // _TOKENS_PER_RANK, inputs.shape[1] // 2)
        factor = _leading(inputs, max(rank, 1)) * spread[:, None]
        rest = (energy - factor.square().sum(1)).clamp(min=0)
        return cls(rest + _OWN_SHARE * energy + _DAMPING, factor)

    def reordered(self, order: Tensor) -> "LowRankGram":
        return LowRankGram(self.diagonal[order], self.factor[order])

    def feedback(self, groups: Iterable[int] = ()) -> list[Feedback]:
        """The panels, from the input with the most energy down. `groups` of columns stay whole."""
        order = rounding_order(self.diagonal + self.factor.square().sum(1), groups).flip(0)
        later = torch.eye(self.factor.shape[1], dtype=torch.float64, device=order.device)
        panels = []
        for columns in reversed(order.split(PANEL)):
            own, diagonal = self.factor[columns].double(), self.diagonal[columns].double()
            reach = torch.cholesky_solve(own.T, torch.linalg.cholesky(later)).T
            # The factor of the reversed matrix gives C = Lᵀ L, with L lower triangular.
            cost = torch.diag(diagonal).addmm_(reach, own.T)
            lower = torch.linalg.cholesky(cost.flip(0, 1)).flip(0, 1).T
            pivots = lower.diagonal()[:, None]
            gain = torch.linalg.solve_triangular(lower.T, reach, upper=True) / pivots
            parts = (lower / pivots, gain, own.T, pivots[:, 0].square(), diagonal)
            panels.append(Feedback(columns, *(part.float().contiguous() for part in parts)))
            later.addmm_(own.T / diagonal, own)
        return panels[::-1]


def _leading(inputs: Tensor, rank: int) -> Tensor:
    """Xᵀ U, where U's orthonormal columns are near X's leading left singular vectors.

    Its product with its own transpose never exceeds XᵀX, so the diagonal that remains is positive.
    """
    seeded = torch.Generator().manual_seed(0)
    directions = torch.randn(rank, inputs.shape[1], generator=seeded, device="cpu").to(inputs)
    for _ in range(_POWER_STEPS):
        basis = _orthonormal(linear(inputs, directions))
        directions = linear(basis.T, inputs.T)
    return directions.T


def _orthonormal(columns: Tensor) -> Tensor:
    """By a Cholesky factor, several times as fast as QR. Dependent columns come out shorter."""
    columns = columns / columns.norm(dim=0).clamp(min=1e-30)
    gram = linear(columns.T, columns.T).double()
    gram.diagonal().add_(_ROUNDING * len(gram))
    inverse = torch.linalg.inv(torch.linalg.cholesky(gram))
    return linear(columns, inverse.float())
