"""Calibrating one block: layer by layer, each on the inputs that it will really get."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from bitkiln.calibration.experts import solve_experts
from bitkiln.calibration.matrices import round_rows
from bitkiln.calibration.precision import bf16_suits
from bitkiln.calibration.weights import BlockWeights, owner_of
from bitkiln.formats.encoder import Encoder
from bitkiln.model.walk.capture import Captured, LayerGroup, find_groups, watch, watch_all
from bitkiln.model.walk.gradients import attention_gradients
from bitkiln.model.walk.replay import BatchState, Replay, first_tensor
from bitkiln.model.walk.shortcuts import Shortcuts, find_feeders
from bitkiln.numerics.matmul import bf16_autocast
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.records.plan import Weight

_BATCH_VALUES = 1 << 22
_MOST_WINDOWS = 8

LastPass = dict[object, Captured]
"""The original model's latest pass, cached for the solvers of the other types."""


@dataclass
class Streams:
    """Every batch's state, in the original and in the model quantized so far."""

    original: list[BatchState]
    quantized: list[BatchState]
    """Empty for the quick method, which runs only the original."""

    def same_inputs(self, other: "Streams") -> bool:
        ours, theirs = (
            [tensor for state in side.original for tensor in state.inputs.values()]
            for side in (self, other)
        )
        return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def windows_per_batch(weights: Sequence[Weight], length: int, device: torch.device) -> int:
    """A CPU is fastest on batches that fit its cache, and a GPU with few passes over experts."""
    if device.type != "cpu":
        return _MOST_WINDOWS * (3 if any(weight.expert for weight in weights) else 1)
    widest = max((max(weight.shape) for weight in weights if weight.linear), default=1)
    return min(max(_BATCH_VALUES // (widest * length), 2), _MOST_WINDOWS)


class BlockSolver:
    """Solves the block that `replay` has loaded, and moves both streams past it."""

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
        self._replay, self._index, self._streams = replay, index, streams
        self._block = replay.blocks[index]
        self._weights = BlockWeights(replay, encoder)
        self._owners: dict[str, list[Weight]] = {}
        for weight in weights:
            self._owners.setdefault(owner_of(weight), []).append(weight)
        self._bf16 = bf16_suits(replay, index, streams.original[0])
        self._mine: dict[int, Shortcuts] = {}
        self._theirs: dict[int, Shortcuts] = {}
        self.solved = self._weights.solved

    def run(self) -> Iterator[None]:
        """Yields after each batch, so that the caller can report progress or stop."""
        replay, streams = self._replay, self._streams
        with self._precision():
            whole = watch_all(replay, self._index, streams.original[0], self._owners)
            groups = find_groups(replay, self._index, whole, self._owners)
            feeders = find_feeders(replay, streams.original[0], whole, groups)
            del whole
            if not groups:
                streams.original[:] = map(replay.step, streams.original)
        for side in (self._mine, self._theirs):
            side |= {batch: Shortcuts(replay, feeders) for batch in range(len(streams.original))}
        for group in groups:
            weights = [weight for layer in group.layers for weight in self._owners.pop(layer)]
            passes = self._passes(group, group is groups[-1])
            if weights[0].expert:
                yield from solve_experts(self._weights, weights, passes, self._bf16)
            else:
                yield from self._solve_group(group, weights, passes)
        for unused in self._owners.values():
            for weight in unused:
                round_rows(self._weights.encoder, weight, None, self.solved)
        for batch, state in enumerate(streams.quantized):
            with self._quantized(batch):
                streams.quantized[batch] = replay.step(state)
            del self._mine[batch]
            yield

    def _passes(self, group: LayerGroup, last: bool) -> Iterator[tuple[Captured, Captured]]:
        """Run each batch up to the group, in the quantized model and in the original."""
        layer, streams = group.layers[0], self._streams
        paths = [self._block, *group.stream, layer]
        stop = ("", layer) if group.stream else (layer, "")
        for batch, state in enumerate(streams.quantized):
            with self._quantized(batch, group.layers):
                mine = watch(self._replay, state, paths, *stop)
            # The last group's pass runs to the end, which also advances the original stream.
            theirs = self._original(batch, paths, ("", "") if last else stop)
            if last and theirs.state:
                streams.original[batch] = theirs.state
                del self._theirs[batch]
            yield mine, theirs

    def _original(self, batch: int, paths: list[str], stop: tuple[str, str]) -> Captured:
        """`stop` has the modules before and after which the pass ends."""
        states, shared = self._streams.original, {} if self._shared is None else self._shared
        key = (batch, len(first_tensor(states[0].inputs)), *paths, *stop)
        if key not in shared:
            shared.clear()
            with self._precision(), self._theirs[batch].taken():
                shared[key] = watch(self._replay, states[batch], paths, *stop)
        return shared[key]

    def _solve_group(
        self, group: LayerGroup, weights: list[Weight], passes: Iterator[tuple[Captured, Captured]]
    ) -> Iterator[None]:
        layer = group.layers[0]
        width = weights[0].matrix[1]
        gradients: Sequence[Tensor | None] = ()
        # Queries, keys and values together have more outputs than inputs.
        if sum(weight.matrix[0] for weight in weights) > width and not group.stream:
            layers = [weight.module for weight in weights]
            gradients = attention_gradients(self._replay, self._streams.original[0], layers)
        statistics = Statistics.empty(self._weights.matrix(weights[0]), width, self._bf16)
        for mine, theirs in passes:
            if group.stream:
                # Fit the original's whole residual stream, so that this layer also cancels earlier
                # error. Later norms divide by the stream's size, so tokens are weighted by that.
                goal = self._stream(theirs, group)
                size = goal.norm(dim=1, keepdim=True).clamp(min=1e-12)
                statistics.add_outputs(
                    mine.input(layer) / size, (goal - self._stream(mine, group)) / size
                )
            else:
                statistics.add_inputs(mine.input(layer), theirs.input(layer))
            yield
        self._weights.solve(weights, statistics, gradients)

    def _stream(self, captured: Captured, group: LayerGroup) -> Tensor:
        return sum((captured.output(layer) for layer in group.stream), captured.input(self._block))

    def _precision(self) -> AbstractContextManager[object]:
        return bf16_autocast(self._replay.device, self._bf16)

    @contextmanager
    def _quantized(self, batch: int, changing: Sequence[str] = ()) -> Iterator[None]:
        with self._weights.quantized(), self._precision(), self._mine[batch].taken(changing):
            yield
