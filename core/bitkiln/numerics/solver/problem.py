"""How far to trust statistics from a limited text: damping for rounding, a ridge for the refit.

Both grow with a layer's inputs per token. Without that, a wide layer or a rarely used expert fits
the calibration text and does worse on any other. Both are multiples of the median input's energy,
since a few huge inputs set the mean.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitkiln.numerics.solver.statistics import Statistics

# Each constant lies in the flat middle of the error on held-out text; see docs/method.md.
_DAMPING = 1.5
_INPUT_RIDGE = 7
_STREAM_RIDGE = 20
# These keep the factoring stable: a share of each input's own energy, and of the mean's.
_OWN_SHARE = 0.02
_MEAN_SHARES = (0.003, 0.05, 1.0)


class UnusableStatistics(ArithmeticError):
    """The inputs were not finite, or all zero."""


@dataclass(frozen=True)
class Problem:
    """Minimise tr(Eᵀ H E), where E is `target` less the rounded weight."""

    target: Tensor
    """The refitted weight, as [inputs, outputs]."""
    hessian: Tensor
    """Damped, and scaled to a mean diagonal of about one."""
    order: Tensor
    """Inputs from the least to the most used."""
    lower: Tensor
    """The Cholesky factor of the Hessian in that order."""


def build_problem(weight: Tensor, statistics: Statistics) -> Problem:
    """For an fp32 weight [outputs, inputs]. Uses up `statistics`."""
    hessian = statistics.hessian()
    unit = hessian.diagonal().mean()
    if not (unit.isfinite() and unit > 0):
        raise UnusableStatistics
    hessian /= unit
    energy = hessian.diagonal().clone()
    order, typical = energy.argsort(stable=True), energy[energy > 0].median()
    inputs_per_token = len(energy) / statistics.tokens

    # Less of the stream's error than of an input's follows from the layer's own input.
    ridge = (
        (_INPUT_RIDGE if statistics.output_cross is None else _STREAM_RIDGE)
        * inputs_per_token
        * typical
    )
    correction = statistics.correction(weight).T[order].div_(unit)
    shift = torch.cholesky_solve(correction, _factor(hessian, energy + ridge, order))
    if not shift.isfinite().all():
        raise UnusableStatistics
    target = weight.T.clone(memory_format=torch.contiguous_format).index_add_(0, order, shift)
    del correction, shift

    damped = energy * (1 + _OWN_SHARE) + _DAMPING * inputs_per_token**0.5 * typical
    return Problem(target, hessian, order, _factor(hessian, damped, order))


def _factor(hessian: Tensor, diagonal: Tensor, order: Tensor) -> Tensor:
    """Set `hessian`'s diagonal, damped until it can be factored, and return the factor."""
    for share in _MEAN_SHARES:
        hessian.diagonal().copy_(diagonal + share)
        lower: Tensor
        lower, failed = torch.linalg.cholesky_ex(hessian[order[:, None], order])
        if not failed and lower.diagonal().isfinite().all():
            return lower
    raise UnusableStatistics
