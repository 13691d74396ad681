"""Passing rounding error on between the rows of one attention head.

An error in a query matters only along the head's keys, and the reverse, and those fill their space
unevenly. So a head's rows are rounded in stages, and each stage makes up for the earlier ones along
the directions that matter: GPTQ's step, across outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bitkiln.numerics.solver.solution import Solution

_HEAD_SIZES = (32, 64, 80, 96, 128, 256)
# Eight gain a little more, and take over twice the operations on a GPU.
_STAGES = 4
_DAMPING = 0.5
# The share of a head's loss that feedback must remove on held-out tokens.
_WORTHWHILE = 0.05


@dataclass(frozen=True)
class Heads:
    order: Tensor
    """[heads, size]: each head's outputs, by falling gradient energy."""
    feedback: Tensor
    """[heads, size, size]: in that order, the share of each earlier error that a row takes on."""


def find_heads(samples: Tensor, steps: Tensor) -> Heads | None:
    """The heads that gain by feedback, if any. `samples` [tokens, outputs] are gradients per step.

    A head is a run of outputs, of the size that gains most.
    """
    tokens, outputs = samples.shape
    sizes = [size for size in _HEAD_SIZES if outputs % size == 0 and tokens >= 4 * size]
    gains = max((_gains(_by_head(samples, size)) for size in sizes), key=torch.sum, default=None)
    if gains is None or not gains.any():
        return None
    size, heads = outputs // len(gains), gains.nonzero()
    order, feedback = _fit(_by_head(samples, size)[heads[:, 0]])
    order += heads * size
    return Heads(order, feedback * steps[order][:, :, None] / steps[order][:, None])


def round_in_stages(
    solution: Solution, target: Tensor, heads: Heads, round_rows: Callable[[Solution, Tensor], None]
) -> None:
    """Round the heads' rows again, except for those of the first stage."""
    errors, size = solution.errors(target).T[heads.order], heads.order.shape[1] // _STAGES
    for start in range(size, size * _STAGES, size):
        stage = slice(start, start + size)
        rows = heads.order[:, stage].flatten()
        passed_on = heads.feedback[:, stage, :start] @ errors[:, :start]
        part, exact = solution.of_outputs(rows), target[:, rows]
        round_rows(part, exact + passed_on.flatten(0, 1).T)
        solution.put_outputs(rows, part)
        errors[:, stage] = part.errors(exact).T.reshape(passed_on.shape)
    solution.rescale(solution.scales.values, solution.scales.offsets)


def _by_head(samples: Tensor, size: int) -> Tensor:
    return samples.view(len(samples), -1, size).transpose(0, 1)


def _fit(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Order and feedback, for samples [heads, tokens, size]."""
    order = samples.square().sum(1).argsort(descending=True, stable=True)
    samples = samples.take_along_dim(order[:, None], 2)
    curvature = (samples.mT @ samples).double()
    energy = curvature.diagonal(0, 1, 2)
    # Damping, since an output with no gradient would otherwise absorb any amount of error.
    energy += _DAMPING * energy + 1e-3 * energy.mean(1, keepdim=True) + 1e-30
    feedback, size = torch.zeros_like(curvature), order.shape[1] // _STAGES
    for start in range(size, size * _STAGES, size):
        shares = torch.linalg.solve_ex(
            curvature[:, start:, start:], curvature[:, start:, :start]
        ).result
        feedback[:, start : start + size, :start] = shares[:, :size]
    return order, feedback.float()


def _gains(samples: Tensor) -> Tensor:
    """How much feedback lowers each head's loss, or zero if that is not worthwhile."""
    chosen, held_out = samples.chunk(2, 1)
    order, feedback = _fit(chosen)
    held_out = held_out.take_along_dim(order[:, None], 2)
    passed = torch.linalg.solve_triangular(
        feedback, held_out, upper=False, left=False, unitriangular=True
    )
    before = held_out.square().sum((1, 2))
    gains = before - passed.square().sum((1, 2))
    return torch.where(gains > _WORTHWHILE * before, gains, 0)
