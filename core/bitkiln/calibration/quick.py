"""The quick method: one pass of the original, and error feedback through low-rank Gram matrices."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from bitkiln.calibration.experts import expert_numbers, routing_of
from bitkiln.calibration.matrices import WEIGHTS_AT_ONCE, Solved, round_rows
from bitkiln.calibration.weights import BlockWeights, owner_of
from bitkiln.formats.encoder import Encoder
from bitkiln.model import experts
from bitkiln.model.walk.capture import Captured, watch
from bitkiln.model.walk.replay import BatchState, Replay, first_tensor
from bitkiln.numerics.solver.low_rank import Feedback, LowRankGram
from bitkiln.numerics.solver.problem import UnusableStatistics
from bitkiln.numerics.solver.quick import solve_quickly
from bitkiln.records.plan import Weight

# An expert with fewer is given other tokens of its layer, up to this many.
_FEWEST_EXPERT_TOKENS = 512

Share = tuple[BlockWeights, Sequence[Weight]]
"""One type's weights of the loaded block."""


class LayerInputs:
    """The statistics of one input, which every weight and type that reads it shares."""

    def __init__(self, inputs: Tensor) -> None:
        """Overwrites `inputs` [tokens, width]."""
        self._gram: LowRankGram | None = None
        with suppress(UnusableStatistics):
            self._gram = LowRankGram.of(inputs)
        self._panels: dict[tuple[int, ...], list[Feedback]] = {}

    def round(self, encoder: Encoder, weight: Weight, matrix: Tensor, solved: Solved) -> None:
        """Round an fp32 `matrix` [outputs, inputs] into `solved`."""
        order = encoder.column_order(weight)
        matrix = matrix.contiguous() if order is None else matrix[:, order]
        grid = encoder.grid(weight, stored := encoder.cast(weight, matrix))
        try:
            rounded = solve_quickly(matrix, grid, self._feedback(grid.adjacent, order))
        except UnusableStatistics:
            solved.fallback_layers += [weight.module] * (
                weight.module not in solved.fallback_layers
            )
            rounded = grid.nearest(stored)
        solved.add_rows(encoder.pack(weight, rounded))
        if encoder.is_adapted(weight):
            back = slice(None) if order is None else order.argsort()
            solved.add_rows(encoder.sample(weight, grid.values(rounded)[:, back]))

    def _feedback(self, groups: tuple[int, ...], order: Tensor | None) -> list[Feedback]:
        if not self._gram:
            raise UnusableStatistics
        if order is not None:
            return self._gram.reordered(order).feedback(groups)
        if groups not in self._panels:
            self._panels[groups] = self._gram.feedback(groups)
        return self._panels[groups]


def solve_block(
    replay: Replay, states: list[BatchState], shares: Sequence[Share]
) -> Iterator[None]:
    """Move `states` past the loaded block and round its weights. Yields now and then."""
    by_owner: dict[str, list[tuple[BlockWeights, Weight]]] = {}
    for block, weights in shares:
        for weight in weights:
            by_owner.setdefault(owner_of(weight), []).append((block, weight))
    passes = []
    for number, state in enumerate(states):
        passes.append(watch(replay, state, by_owner, outputs=False))
        states[number] = passes[-1].state or state
        yield
    for owners in _sharing_inputs(passes[0], by_owner):
        readers = [reader for owner in owners for reader in by_owner.pop(owner)]
        seen = [own for own in passes if owners[0] in own.arguments]
        if readers[0][1].expert:
            yield from _solve_experts(readers, seen)
        else:
            inputs = LayerInputs(torch.cat([own.input(owners[0]) for own in seen]))
            for block, weight in readers:
                inputs.round(block.encoder, weight, block.matrix(weight), block.solved)
                yield
        for own in seen:
            own.arguments = {path: a for path, a in own.arguments.items() if path not in owners}
    for block, weight in (reader for unused in by_owner.values() for reader in unused):
        round_rows(block.encoder, weight, None, block.solved)


def solve_head(encoder: Encoder, weight: Weight, inputs: Tensor, solved: Solved) -> Iterator[None]:
    """A run of rows at a time, where its codec allows."""
    statistics, values = LayerInputs(inputs), encoder.read_matrix(weight)
    step = WEIGHTS_AT_ONCE // values.shape[1] if encoder.codec(weight).block else len(values)
    for rows in values.split(max(step, 1)):
        statistics.round(encoder, weight, rows.float(), solved)
        yield


def _sharing_inputs(captured: Captured, owners: Iterable[str]) -> list[list[str]]:
    """Layers that never ran are left out."""
    groups: dict[object, list[str]] = {}
    for owner in (owner for owner in owners if owner in captured.arguments):
        given = captured.arguments[owner]
        first = first_tensor(given)
        key = (first.data_ptr(), first.shape) if len(given) == 1 else owner
        groups.setdefault(key, []).append(owner)
    return list(groups.values())


def _solve_experts(
    readers: Sequence[tuple[BlockWeights, Weight]], passes: Sequence[Captured]
) -> Iterator[None]:
    """Each expert on the tokens routed to it, which count by the share that the router gives it."""
    first, owner = readers[0], owner_of(readers[0][1])
    module = first[0].owner(first[1])
    batches = [routing_of(own, owner, module) for own in passes]
    inputs, routes, shares = map(torch.cat, zip(*batches, strict=True))
    by_number: dict[int, list[tuple[BlockWeights, Weight]]] = {}
    for block, weight in readers:
        for number in expert_numbers(weight):
            by_number.setdefault(number, []).append((block, weight))
    for number, own in sorted(by_number.items()):
        tokens, slots = torch.where(routes == number)
        counts = shares[tokens, slots].float()
        if (lacking := min(_FEWEST_EXPERT_TOKENS, len(inputs)) - len(tokens)) > 0:
            borrowed = torch.linspace(0, len(inputs) - 1, lacking, device=tokens.device).long()
            tokens = torch.cat([tokens, borrowed])
            counts = torch.cat([counts, shares.float().median().expand(lacking)])
        seen = inputs[tokens]
        hidden = experts.activate(module, number, seen)
        before, after = (LayerInputs(values * counts[:, None]) for values in (seen, hidden))
        for block, weight in own:
            found = after if block.projection(weight) in experts.DOWN else before
            found.round(block.encoder, weight, block.matrix(weight, number), block.solved)
        yield
