"""Cancelling rounding error along the few directions of a layer's output that matter most.

Where a head's queries are huge along one direction, training leaves its keys almost constant along
it. Rounding each row on its own undoes that, and a small error in the keys becomes a large one in
the attention's logits. So rows are rounded in stages, and each stage's error along such directions
is passed on to the rows still to come: GPTQ's step, across outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bitkiln.numerics.matmul import linear
from bitkiln.numerics.solver.solution import Solution

_OUTPUTS_PER_DIRECTION = 64
_MOST_DIRECTIONS = 64
# The share of the loss that those directions must carry; see docs/method.md.
_DOMINANT = 0.6
_DAMPING = 0.01
_LAST_STAGE = 8


@dataclass(frozen=True)
class Directions:
    """An error e in the outputs costs |e @ vectors|² + e² @ rest."""

    vectors: Tensor
    """[outputs, directions]."""
    rest: Tensor

    def cost(self, errors: Tensor, hessian: Tensor) -> Tensor:
        """The loss of errors [inputs, outputs] in the weight."""
        errors = torch.cat([errors @ self.vectors, errors * self.rest.sqrt()], 1)
        return (linear(hessian, errors.T) * errors).sum()


def per_step(gradients: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """`gradients` [tokens, outputs] per rounding step of each output, and those steps.

    An output's rounding error is proportional to its `scales` [groups, outputs].
    """
    steps = scales.norm(dim=0)
    samples = gradients * steps
    # A few tokens, such as the first, would otherwise decide alone.
    sizes = samples.norm(dim=1, keepdim=True)
    samples /= sizes.clamp(min=sizes.median())
    return samples, torch.where(steps > 0, steps, steps.max())


def find_directions(samples: Tensor, steps: Tensor) -> Directions | None:
    """None unless a few directions dominate what `per_step` gives."""
    count = min(len(steps) // _OUTPUTS_PER_DIRECTION, _MOST_DIRECTIONS, len(samples) // 8)
    if not (count and samples.isfinite().all()):
        return None
    # Any sample has leading directions, so they are judged on held-out tokens.
    chosen, held_out = samples.chunk(2)
    share = (held_out @ _leading(chosen, count)).square().sum() / held_out.square().sum()
    if not share > _DOMINANT:
        return None
    basis = _leading(samples, count)
    directions, energy = basis * (samples @ basis).norm(dim=0), samples.square().sum(0)
    rest = (energy - directions.square().sum(1)).clamp(min=0) + _DAMPING * energy.mean()
    return Directions(directions / steps[:, None], rest / steps.square())


def cancel_errors(
    solution: Solution,
    target: Tensor,
    hessian: Tensor,
    dominant: Directions,
    round_rows: Callable[[Solution, Tensor], None],
) -> None:
    """Choose half of the rows' codes anew, under the same scales, and keep them if they cost less.

    Each stage takes half of the rows left, in a shuffled order so that every head has some in each.
    """
    directions, errors = dominant.vectors, solution.errors(target)
    before, codes = dominant.cost(errors, hessian), solution.codes.clone()
    seeded = torch.Generator().manual_seed(0)
    shuffled = torch.randperm(len(directions), generator=seeded, device="cpu").to(target.device)
    kept, left = shuffled.chunk(2)
    passed_on = errors[:, kept] @ directions[kept]
    del errors
    while len(left):
        size = len(left) if len(left) <= _LAST_STAGE else len(left) // 2
        # The cheapest shifts of the remaining rows that cancel `passed_on`, by Woodbury's identity.
        along = directions[left].double()
        weighted = along / dominant.rest[left, None]
        system = along.T @ weighted
        system.diagonal().add_(1)
        shares = torch.linalg.solve(system, weighted[:size].T).float()
        rows, left = left[:size], left[size:]
        part = solution.of_outputs(rows)
        round_rows(part, target[:, rows] + passed_on @ shares)
        solution.put_outputs(rows, part)
        passed_on += (target[:, rows] - part.values()) @ directions[rows]
    if not dominant.cost(solution.errors(target), hessian) < before:
        solution.codes = codes


def _leading(samples: Tensor, count: int) -> Tensor:
    """The leading right singular vectors as columns, by subspace iteration from a fixed start."""
    seeded = torch.Generator().manual_seed(0)
    basis = torch.randn(samples.shape[1], count, generator=seeded, device="cpu").to(samples)
    for _ in range(3):
        basis = torch.linalg.qr(samples.T @ torch.linalg.qr(samples @ basis).Q).Q
    rotation: Tensor = torch.linalg.svd(samples @ basis, full_matrices=False).Vh
    return basis @ rotation.T
