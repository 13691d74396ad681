"""Calibrating one block: layer by layer, each on the inputs that it will really get."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bitkiln.formats.encoder import Encoder
from bitkiln.model import experts
from bitkiln.model.walk.attention_cache import AttentionCache
from bitkiln.model.walk.capture import Captured, LayerGroup, find_groups, watch
from bitkiln.model.walk.replay import BatchState, Replay
from bitkiln.numerics.matmul import bf16_autocast
from bitkiln.numerics.solver.problem import UnusableStatistics
from bitkiln.numerics.solver.scale_search import round_with_search
from bitkiln.numerics.solver.solve import solve
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.records.plan import Weight

FEWEST_EXPERT_TOKENS = 128


@dataclass
class Streams:
    """Every batch, as it stands in the original and in the model quantized so far."""

    original: list[BatchState]
    quantized: list[BatchState]


@dataclass
class Solved:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    starved_experts: int = 0
    fallback_layers: list[str] = field(default_factory=list)


class BlockSolver:
    """For the block that `replay` has loaded. Moves both streams past it."""

    def __init__(
        self,
        replay: Replay,
        index: int,
        weights: Sequence[Weight],
        encoder: Encoder,
        streams: Streams,
    ) -> None:
        self._replay, self._index, self._encoder, self._streams = replay, index, encoder, streams
        self._block = replay.blocks[index]
        self._rounded: dict[nn.Parameter, Tensor] = {}
        self._owners: dict[str, list[Weight]] = {}
        for weight in weights:
            owner = weight.module.rsplit(".", 2)[0] if weight.expert else weight.module
            self._owners.setdefault(owner, []).append(weight)
        # A pass ends at the first layer that is not yet rounded, so all that it runs is final.
        self._attention = [(AttentionCache(), AttentionCache()) for _ in streams.original]
        self.solved = Solved()

    def run(self) -> Iterator[None]:
        """Yields after each batch, so that a caller can show life or stop."""
        streams = self._streams
        with bf16_autocast(self._replay.device):
            groups = find_groups(self._replay, self._index, streams.original[0], self._owners)
            if not groups:
                streams.original[:] = map(self._replay.step, streams.original)
        for group in groups:
            weights = [weight for layer in group.layers for weight in self._owners.pop(layer)]
            solver = self._solve_experts if weights[0].expert else self._solve_group
            yield from solver(group, weights, group is groups[-1])
        for unused in self._owners.values():
            for weight in unused:
                self._solve([weight], None)
        for batch, state in enumerate(streams.quantized):
            with self._quantized(), bf16_autocast(self._replay.device), self._attention[batch][0]:
                streams.quantized[batch] = self._replay.step(state)
            yield

    def _passes(self, group: LayerGroup, last: bool) -> Iterator[tuple[Captured, Captured]]:
        """Each batch up to the group, in the quantized model and in the original."""
        layer, streams = group.layers[0], self._streams
        paths = [self._block, *group.stream, layer]
        stop = {"after" if group.stream else "before": layer}
        for batch, state in enumerate(streams.quantized):
            with self._quantized(), bf16_autocast(self._replay.device), self._attention[batch][0]:
                mine = watch(self._replay, state, paths, **stop)
            # The last group's pass runs on, and so moves the original stream for free.
            with bf16_autocast(self._replay.device), self._attention[batch][1]:
                theirs = watch(self._replay, streams.original[batch], paths, **{} if last else stop)
            if last and theirs.state:
                streams.original[batch] = theirs.state
            yield mine, theirs

    def _solve_group(self, group: LayerGroup, weights: list[Weight], last: bool) -> Iterator[None]:
        layer = group.layers[0]
        captured = Statistics.empty(self._matrix(weights[0]), weights[0].matrix[1])
        for mine, theirs in self._passes(group, last):
            if group.stream:
                # Aim at the original's whole residual stream, so that this layer also takes out the
                # error that came down it. Later norms divide by its size, so tokens count by that.
                goal = self._stream(theirs, group)
                size = goal.norm(dim=1, keepdim=True).clamp(min=1e-12)
                captured.add_outputs(
                    mine.input(layer) / size, (goal - self._stream(mine, group)) / size
                )
            else:
                captured.add_inputs(mine.input(layer), theirs.input(layer))
            yield
        self._solve(weights, captured)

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
        by_number: dict[int, dict[str, Weight]] = {}
        for weight in weights:
            _, expert, projection = weight.module.rsplit(".", 2)
            by_number.setdefault(int(expert), {})[projection] = weight
        for number, projections in by_number.items():
            gate, up, down = (
                next(projections[name] for name in names if name in projections)
                for names in (experts.GATE, experts.UP, experts.DOWN)
            )
            tokens, slots = torch.where(routes == number)
            if len(tokens) < FEWEST_EXPERT_TOKENS:
                self.solved.starved_experts += 1
                for weight in (gate, up, down):
                    self._solve([weight], None)
                continue
            # A token counts by the share that the router gives this expert.
            share, ours, theirs = shares[tokens, slots, None], inputs[tokens], originals[tokens]
            self._solve([gate, up], _statistics(ours * share, theirs * share))
            theirs = experts.activate(module, number, theirs)
            with self._quantized():
                ours = experts.activate(module, number, ours)
            self._solve([down], _statistics(ours * share, theirs * share))
            yield

    def _solve(self, weights: list[Weight], captured: Statistics | None) -> None:
        """Choose the weights' codes; by a scale search alone when nothing was captured."""
        stored = [self._encoder.cast(w, self._matrix(w)).contiguous() for w in weights]
        grids = [self._encoder.grid(w, values) for w, values in zip(weights, stored, strict=True)]
        matrices = [self._matrix(weight) for weight in weights]
        if captured is None:
            results = [
                round_with_search(m.contiguous(), g) for m, g in zip(matrices, grids, strict=True)
            ]
        else:
            try:
                results = solve(matrices, grids, captured)
            except UnusableStatistics:
                self.solved.fallback_layers += [weight.module for weight in weights]
                results = [grid.nearest(values) for grid, values in zip(grids, stored, strict=True)]
        for weight, grid, rounded in zip(weights, grids, results, strict=True):
            self.solved.tensors |= self._encoder.pack(weight, rounded)
            for parameter in self._owner(weight).parameters():
                if parameter.ndim > 1 and parameter not in self._rounded:
                    self._rounded[parameter] = parameter.data.clone()
            with self._quantized():
                self._matrix(weight).copy_(grid.values(rounded))

    def _owner(self, weight: Weight) -> nn.Module:
        path = weight.module.rsplit(".", 2)[0] if weight.expert else weight.module
        owner: nn.Module = self._replay.skeleton.module.get_submodule(path)
        return owner

    def _matrix(self, weight: Weight) -> Tensor:
        """A view of the loaded weight as [outputs, inputs]."""
        if weight.expert:
            _, number, projection = weight.module.rsplit(".", 2)
            return experts.matrix_of(self._owner(weight), int(number), projection)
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


def _statistics(inputs: Tensor, originals: Tensor) -> Statistics:
    captured = Statistics.empty(inputs, inputs.shape[1])
    captured.add_inputs(inputs, originals)
    return captured
