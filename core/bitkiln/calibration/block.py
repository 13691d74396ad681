"""Calibrating one block: layer by layer, each on the inputs that it will really get."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bitkiln.calibration.matrices import Solved, round_matrices, round_rows
from bitkiln.calibration.precision import bf16_suits
from bitkiln.formats.encoder import Encoder
from bitkiln.model import experts
from bitkiln.model.walk.attention_cache import AttentionCache
from bitkiln.model.walk.capture import Captured, LayerGroup, find_groups, watch
from bitkiln.model.walk.gradients import attention_gradients
from bitkiln.model.walk.replay import BatchState, Replay
from bitkiln.numerics.matmul import bf16_autocast
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.records.plan import Weight

FEWEST_EXPERT_TOKENS = 128

LastPass = dict[object, Captured]
"""The original's latest pass, which the solvers of other types are about to ask for too."""


@dataclass
class Streams:
    """Every batch, as it stands in the original and in the model quantized so far."""

    original: list[BatchState]
    quantized: list[BatchState]


class BlockSolver:
    """For the block that `replay` has loaded. Moves both streams past it."""

    def __init__(
        self,
        replay: Replay,
        index: int,
        weights: Sequence[Weight],
        encoder: Encoder,
        streams: Streams,
        shared: LastPass | None = None,
    ) -> None:
        self._shared = shared
        self._replay, self._index, self._encoder, self._streams = replay, index, encoder, streams
        self._block = replay.blocks[index]
        self._rounded: dict[nn.Parameter, Tensor] = {}
        self._owners: dict[str, list[Weight]] = {}
        for weight in weights:
            self._owners.setdefault(_owner_of(weight), []).append(weight)
        # A pass ends at the first layer that is not yet rounded, so all that it runs is final.
        self._attention = [(AttentionCache(), AttentionCache()) for _ in streams.original]
        self._bf16 = bf16_suits(replay, index, streams.original[0])
        self.solved = Solved()

    def run(self) -> Iterator[None]:
        """Yields after each batch, so that a caller can show life or stop."""
        streams = self._streams
        with self._precision():
            groups = find_groups(self._replay, self._index, streams.original[0], self._owners)
            if not groups:
                streams.original[:] = map(self._replay.step, streams.original)
        for group in groups:
            weights = [weight for layer in group.layers for weight in self._owners.pop(layer)]
            solver = self._solve_experts if weights[0].expert else self._solve_group
            yield from solver(group, weights, group is groups[-1])
        for unused in self._owners.values():
            for weight in unused:
                round_rows(self._encoder, weight, None, self.solved)
        for batch, state in enumerate(streams.quantized):
            with self._quantized(), self._precision(), self._attention[batch][0]:
                streams.quantized[batch] = self._replay.step(state)
            yield

    def _passes(self, group: LayerGroup, last: bool) -> Iterator[tuple[Captured, Captured]]:
        """Each batch up to the group, in the quantized model and in the original."""
        layer, streams = group.layers[0], self._streams
        paths = [self._block, *group.stream, layer]
        stop = {"after" if group.stream else "before": layer}
        for batch, state in enumerate(streams.quantized):
            with self._quantized(), self._precision(), self._attention[batch][0]:
                mine = watch(self._replay, state, paths, **stop)
            # The last group's pass runs on, and so moves the original stream for free.
            theirs = self._original(batch, paths, {} if last else stop)
            if last and theirs.state:
                streams.original[batch] = theirs.state
            yield mine, theirs

    def _original(self, batch: int, paths: list[str], stop: dict[str, str]) -> Captured:
        states, shared = self._streams.original, {} if self._shared is None else self._shared
        key = (batch, len(states[0].inputs["input_ids"]), *paths, *stop.items())
        if key not in shared:
            shared.clear()
            with self._precision(), self._attention[batch][1]:
                shared[key] = watch(self._replay, states[batch], paths, **stop)
        return shared[key]

    def _solve_group(self, group: LayerGroup, weights: list[Weight], last: bool) -> Iterator[None]:
        layer = group.layers[0]
        width = weights[0].matrix[1]
        gradients: Sequence[Tensor | None] = ()
        # Queries, keys and values together are wider than their input; what follows them is not.
        if sum(weight.matrix[0] for weight in weights) > width and not group.stream:
            layers = [weight.module for weight in weights]
            gradients = attention_gradients(self._replay, self._streams.original[0], layers)
        statistics = Statistics.empty(self._matrix(weights[0]), width, self._bf16)
        for mine, theirs in self._passes(group, last):
            if group.stream:
                # Aim at the original's whole residual stream, so that this layer also takes out the
                # error that came down it. Later norms divide by its size, so tokens count by that.
                goal = self._stream(theirs, group)
                size = goal.norm(dim=1, keepdim=True).clamp(min=1e-12)
                statistics.add_outputs(
                    mine.input(layer) / size, (goal - self._stream(mine, group)) / size
                )
            else:
                statistics.add_inputs(mine.input(layer), theirs.input(layer))
            yield
        self._solve(weights, statistics, gradients=gradients)

    def _stream(self, captured: Captured, group: LayerGroup) -> Tensor:
        return sum((captured.output(layer) for layer in group.stream), captured.input(self._block))

    def _solve_experts(
        self, group: LayerGroup, weights: list[Weight], last: bool
    ) -> Iterator[None]:
        owner = group.layers[0]
        batches = []
        for mine, original in self._passes(group, last):
            routing = mine.arguments[owner][1:3]
            batches.append((mine.input(owner), *routing, original.input(owner)))
            yield
        inputs, routes, shares, originals = map(torch.cat, zip(*batches, strict=True))
        del batches
        module = self._replay.skeleton.module.get_submodule(owner)
        by_number: dict[int, list[Weight]] = {}
        for weight in weights:
            numbers = range(weight.shape[0]) if weight.role == "stack" else [_expert_of(weight)]
            for number in numbers:
                by_number.setdefault(number, []).append(weight)
        for number, matrices in by_number.items():
            down = [weight for weight in matrices if self._projection(weight) in experts.DOWN]
            gate_up = [weight for weight in matrices if weight not in down]
            tokens, slots = torch.where(routes == number)
            if len(tokens) < FEWEST_EXPERT_TOKENS:
                self.solved.starved_experts += 1
                self._solve(matrices, None, number)
                continue
            # A token counts by the share that the router gives this expert.
            share, ours, theirs = shares[tokens, slots, None], inputs[tokens], originals[tokens]
            self._solve(gate_up, self._statistics(ours * share, theirs * share), number)
            theirs = experts.activate(module, number, theirs)
            with self._quantized():
                ours = experts.activate(module, number, ours)
            self._solve(down, self._statistics(ours * share, theirs * share), number)
            yield

    def _solve(
        self,
        weights: list[Weight],
        statistics: Statistics | None,
        expert: int = 0,
        gradients: Sequence[Tensor | None] = (),
    ) -> None:
        """Round the weights, or that expert's share of a stack, and put the result in place."""
        matrices = [self._matrix(weight, expert) for weight in weights]
        results = round_matrices(
            self._encoder, weights, matrices, statistics, self.solved, gradients
        )
        for weight, (packed, values) in zip(weights, results, strict=True):
            self.solved.add_rows(packed)
            for parameter in self._owner(weight).parameters():
                if parameter.ndim > 1 and parameter not in self._rounded:
                    self._rounded[parameter] = parameter.data.clone()
            with self._quantized():
                self._matrix(weight, expert).copy_(values)

    def _statistics(self, inputs: Tensor, originals: Tensor) -> Statistics:
        statistics = Statistics.empty(inputs, inputs.shape[1], self._bf16)
        statistics.add_inputs(inputs, originals)
        return statistics

    def _precision(self) -> AbstractContextManager[object]:
        return bf16_autocast(self._replay.device, self._bf16)

    def _owner(self, weight: Weight) -> nn.Module:
        owner: nn.Module = self._replay.skeleton.module.get_submodule(_owner_of(weight))
        return owner

    def _projection(self, weight: Weight) -> str:
        path = self._replay.path_of(weight.key) if weight.role == "stack" else weight.module
        return path.rpartition(".")[2]

    def _matrix(self, weight: Weight, expert: int = 0) -> Tensor:
        """A view of the loaded weight as [outputs, inputs]."""
        if weight.expert:
            return experts.matrix_of(self._owner(weight), expert, self._projection(weight))
        matrix = self._owner(weight).get_parameter("weight").data
        return matrix.T if weight.transposed else matrix

    @contextmanager
    def _quantized(self) -> Iterator[None]:
        """Put the weights that have been rounded so far in the originals' place."""
        originals = {parameter: parameter.data for parameter in self._rounded}
        for parameter, values in self._rounded.items():
            parameter.data = values
        try:
            yield
        finally:
            for parameter, values in originals.items():
                parameter.data = values


def _owner_of(weight: Weight) -> str:
    """The module that is called. One expert's matrix is part of the module that holds them all."""
    return weight.module.rsplit(".", 2)[0] if weight.role == "expert" else weight.module


def _expert_of(weight: Weight) -> int:
    return int(weight.module.rsplit(".", 2)[1])
