"""How far to trust statistics from a limited text: damping for rounding, a ridge for the refit.

Both grow with a layer's inputs per token. Without that, a wide layer or a rarely used expert fits
the calibration text and does worse on any other. Both are multiples of the median input's energy,
since a few huge inputs set the mean.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitkiln.numerics.solver.cholesky import factor
from bitkiln.numerics.solver.statistics import Statistics

# Each constant is near a flat minimum of the error on held-out text; see docs/method.md.
_DAMPING = 1.5
_INPUT_RIDGE = 7
_STREAM_RIDGE = 20
_WIDE = 1536
_WIDE_INPUT_RIDGE = 14
_WIDE_STREAM_RIDGE = 50
# These keep the factoring stable: a share of each input's own energy, and of the mean's.
_OWN_SHARE = 0.02
_MEAN_SHARES = (0.003, 0.05, 1.0)


class UnusableStatistics(ArithmeticError):
    """The inputs were not finite, or all zero."""


@dataclass(frozen=True)
class Problem:
    """Minimise tr(Eᵀ H E), where E is `target` minus the rounded weight, for a batch of layers."""

    target: Tensor
    """The refitted weights, as [layers x inputs, outputs]."""
    hessian: Tensor
    """[layers, inputs, inputs], damped, and scaled to a mean diagonal of about one."""
    order: Tensor
    """Each layer's rows of `target`, by falling input energy."""
    feedback: Tensor
    """In that order, the share of each earlier input's error that an input takes on."""
    importance: Tensor
    """[layers, inputs]. What an input's error costs after the later ones have made up for it."""


def join(problems: Sequence[Problem]) -> Problem:
    """One batch of single layers that have the same shape."""
    if len(problems) == 1:
        return problems[0]
    parts = {name: torch.cat([vars(one)[name] for one in problems]) for name in vars(problems[0])}
    order = parts["order"]
    order += torch.arange(0, order.numel(), order.shape[1], device=order.device)[:, None]
    return Problem(**parts)


def build_problem(weight: Tensor, statistics: Statistics, groups: Iterable[int] = ()) -> Problem:
    """For an fp32 weight [outputs, inputs]. Overwrites `statistics`."""
    hessian, unit, energy, median = _scaled(statistics)
    order = rounding_order(energy, groups)
    inputs_per_token = len(energy) / statistics.tokens

    ridge = _ridge(len(weight), len(energy), statistics) * median
    correction = statistics.correction(weight).T[order].div_(unit)
    shift = torch.cholesky_solve(correction, _factor(hessian, energy + ridge, order))
    if not math.isfinite(shift.sum()):
        raise UnusableStatistics
    target = weight.T.clone(memory_format=torch.contiguous_format).index_add_(0, order, shift)
    del correction, shift

    # GPTQ's rounding, written on H's own Cholesky factor, which it reads from the last row up.
    lower = _factor(hessian, _damped(energy, median, inputs_per_token), order)
    pivots = lower.diagonal().clone()
    feedback = lower.div_(pivots).T.flip(0, 1).contiguous()
    importance = torch.empty_like(pivots).index_copy_(0, order, pivots.square())
    return Problem(target, hessian[None], order.flip(0)[None], feedback[None], importance[None])


def rounding_order(energy: Tensor, groups: Iterable[int]) -> Tensor:
    """The inputs from the least to the most energy, with groups of the given sizes kept whole."""
    order = energy.argsort(stable=True)
    for size in sorted(groups):
        ranks = energy.view(-1, size).sum(1).argsort(stable=True).argsort()
        order = order[ranks[order // size].argsort(stable=True)]
    return order


def feedback_importance(statistics: Statistics) -> Tensor:
    """Only a problem's `importance`, in the Gram matrix's units. Overwrites `statistics`."""
    hessian, unit, energy, median = _scaled(statistics)
    order = energy.argsort(stable=True)
    lower = _factor(hessian, _damped(energy, median, len(energy) / statistics.tokens), order)
    return lower.diagonal().square()[order.argsort()] * unit


def _scaled(statistics: Statistics) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The Gram matrix over its mean diagonal, that mean, the new diagonal and its median."""
    hessian = statistics.hessian()
    unit = hessian.diagonal().mean()
    if not 0 < unit.item() < math.inf:
        raise UnusableStatistics
    energy = hessian.div_(unit).diagonal().clone()
    return hessian, unit, energy, torch.where(energy > 0, energy, torch.nan).nanmedian()


def _ridge(outputs: int, inputs: int, statistics: Statistics) -> float:
    """Larger for a fit to the residual stream, whose error the layer's input predicts less well."""
    if statistics.output_cross is None:
        strength = (_WIDE_INPUT_RIDGE if inputs >= _WIDE else _INPUT_RIDGE) * inputs
    else:
        strength = _WIDE_STREAM_RIDGE * outputs if outputs >= _WIDE else _STREAM_RIDGE * inputs
    return strength / statistics.tokens


def _damped(energy: Tensor, median: Tensor, inputs_per_token: float) -> Tensor:
    strength = math.sqrt(inputs_per_token) + min(inputs_per_token, 1)
    return energy * (1 + _OWN_SHARE) + _DAMPING * strength * median


def _factor(hessian: Tensor, diagonal: Tensor, order: Tensor) -> Tensor:
    """Set `hessian`'s diagonal, damped until it can be factored, and return the factor."""
    for share in _MEAN_SHARES:
        hessian.diagonal().copy_(diagonal + share)
        if (lower := factor(hessian[order[:, None], order])) is not None:
            return lower
    raise UnusableStatistics
