"""Calibrating a layer's experts, each on the tokens that are routed to it."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from bitkiln.calibration.weights import BlockWeights, owner_of
from bitkiln.model import experts
from bitkiln.model.walk.capture import Captured
from bitkiln.numerics import rounding
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.planning.cost.estimate import EXPERT_BATCH_VALUES
from bitkiln.records.plan import Weight

FEWEST_EXPERT_TOKENS = 128


def solve_experts(
    block: BlockWeights,
    weights: Sequence[Weight],
    passes: Iterable[tuple[Captured, Captured]],
    bf16: bool,
) -> Iterator[None]:
    """`passes` has each batch up to the experts, in the quantized model and in the original."""
    owner, module = owner_of(weights[0]), block.owner(weights[0])
    batches = []
    for mine, original in passes:
        ours, routes, shares = routing_of(mine, owner, module)
        theirs = original.input(owner)
        if not mine.arguments[owner][1:3]:
            theirs = theirs[mine.input(owner).any(1)]
            theirs = torch.where(theirs.any(1, keepdim=True), theirs, ours)
        batches.append((ours, routes, shares, theirs))
        yield
    inputs, routes, shares, originals = map(torch.cat, zip(*batches, strict=True))
    del batches
    by_number: dict[int, list[Weight]] = {}
    for weight in weights:
        for number in expert_numbers(weight):
            by_number.setdefault(number, []).append(weight)
    numbers, size = list(by_number), _batch_size(inputs, weights)
    for start in range(0, len(numbers), size):
        batch = {number: by_number[number] for number in numbers[start : start + size]}
        routed = {number: torch.where(routes == number) for number in batch}
        # A token is weighted by the router's weight for this expert.
        seen = {
            number: (inputs[tokens], originals[tokens], shares[tokens, slots, None])
            for number, (tokens, slots) in routed.items()
            if len(tokens) >= FEWEST_EXPERT_TOKENS
        }
        block.solved.starved_experts += len(batch) - len(seen)
        _solve(block, batch, seen, bf16, down=False)
        for number, (ours, theirs, share) in seen.items():
            theirs = experts.activate(module, number, theirs)
            with block.quantized():
                seen[number] = experts.activate(module, number, ours), theirs, share
        _solve(block, batch, seen, bf16, down=True)
        yield


def _batch_size(inputs: Tensor, weights: Sequence[Weight]) -> int:
    """How many experts to solve at once. A GPU needs many, and a CPU gains nothing."""
    if rounding.fused(inputs):
        return 1
    width = max(weight.matrix[1] for weight in weights)
    return max(EXPERT_BATCH_VALUES // width**2, 1)


def _solve(
    block: BlockWeights,
    batch: dict[int, list[Weight]],
    seen: dict[int, tuple[Tensor, Tensor, Tensor]],
    bf16: bool,
    down: bool,
) -> None:
    """Solve either the experts' down projections or their other ones."""

    def statistics(ours: Tensor, theirs: Tensor, share: Tensor) -> Statistics:
        found = Statistics.empty(ours, ours.shape[1], bf16)
        found.add_inputs(ours * share, theirs * share)
        return found

    block.solve_experts(
        {
            number: (
                [w for w in weights if (block.projection(w) in experts.DOWN) == down],
                statistics(*seen[number]) if number in seen else None,
            )
            for number, weights in batch.items()
        }
    )


def routing_of(captured: Captured, owner: str, module: nn.Module) -> tuple[Tensor, ...]:
    """The experts' inputs, with each token's experts and their shares."""
    inputs = captured.input(owner)
    if routing := captured.arguments[owner][1:3]:
        return inputs, *routing
    # Llama 4 gives each expert every token, times its share, which is mostly zero.
    rows = inputs.any(1).nonzero()[:, 0]
    routes = rows[:, None] // (len(inputs) // len(module.get_parameter(experts.DOWN[0])))
    return inputs[rows], routes, torch.ones_like(inputs[rows, :1])


def expert_numbers(weight: Weight) -> Sequence[int]:
    stack = weight.role == "stack"
    return range(weight.shape[0]) if stack else [int(weight.module.rsplit(".", 2)[1])]
