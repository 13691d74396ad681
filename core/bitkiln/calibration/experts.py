"""Calibrating a layer's experts, each on the tokens that are routed to it."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from bitkiln.calibration.weights import BlockWeights, owner_of
from bitkiln.model import experts
from bitkiln.model.walk.capture import Captured
from bitkiln.numerics.solver.statistics import Statistics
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
        ours, theirs = mine.input(owner), original.input(owner)
        if routing := mine.arguments[owner][1:3]:
            batches.append((ours, *routing, theirs))
        else:
            batches.append(_unrouted(ours, theirs, len(module.get_parameter(experts.DOWN[0]))))
        yield
    inputs, routes, shares, originals = map(torch.cat, zip(*batches, strict=True))
    del batches
    by_number: dict[int, list[Weight]] = {}
    for weight in weights:
        numbers = range(weight.shape[0]) if weight.role == "stack" else [_expert_of(weight)]
        for number in numbers:
            by_number.setdefault(number, []).append(weight)
    for number, matrices in by_number.items():
        down = [weight for weight in matrices if block.projection(weight) in experts.DOWN]
        gate_up = [weight for weight in matrices if weight not in down]
        tokens, slots = torch.where(routes == number)
        if len(tokens) < FEWEST_EXPERT_TOKENS:
            block.solved.starved_experts += 1
            block.solve(matrices, None, number)
            continue
        # A token counts by the share that the router gives this expert.
        share, ours, theirs = shares[tokens, slots, None], inputs[tokens], originals[tokens]
        block.solve(gate_up, _statistics(ours * share, theirs * share, bf16), number)
        theirs = experts.activate(module, number, theirs)
        with block.quantized():
            ours = experts.activate(module, number, ours)
        block.solve(down, _statistics(ours * share, theirs * share, bf16), number)
        yield


def _unrouted(ours: Tensor, theirs: Tensor, count: int) -> tuple[Tensor, ...]:
    """Llama 4 gives each expert every token, times its share, which is mostly zero."""
    rows = ours.any(1).nonzero()[:, 0]
    routes = rows[:, None] // (len(ours) // count)
    ours, theirs = ours[rows], theirs[rows]
    theirs = torch.where(theirs.any(1, keepdim=True), theirs, ours)
    return ours, routes, torch.ones_like(ours[:, :1]), theirs


def _statistics(inputs: Tensor, originals: Tensor, bf16: bool) -> Statistics:
    statistics = Statistics.empty(inputs, inputs.shape[1], bf16)
    statistics.add_inputs(inputs, originals)
    return statistics


def _expert_of(weight: Weight) -> int:
    return int(weight.module.rsplit(".", 2)[1])
