"""Writing the output's weight files, each at most once."""

from collections.abc import Iterator

import torch

from bitkiln.numerics.sparsity import SparsityTally
from bitkiln.output.gguf_part import GgufPart
from bitkiln.output.shard_part import ShardPart
from bitkiln.records import types
from bitkiln.records.events import Event
from bitkiln.records.plan import Part
from bitkiln.workspace import Receipt, Workspace


class PartWriter:
    def __init__(self, space: Workspace, device: torch.device) -> None:
        self._space = space
        gguf = types.TYPES[space.plan.recipe.type].family == types.GGUF
        self._files = GgufPart(space, device) if gguf else ShardPart(space, device)
        self._total = sum(self._size(part) for part in space.plan.parts)

    def write(self, part: Part) -> Iterator[Event]:
        """Does nothing if the part is finished."""
        space = self._space
        if space.has(part.file):
            return
        done = sum(self._size(other) for other in space.plan.parts if space.has(other.file))
        sparsity = SparsityTally()
        for weight in self._files.write(part, sparsity):
            done += weight.numel
            yield Event("quantize", weight.module or weight.key, done, self._total)
        space.remember(part.file, Receipt(self._files.read_back(part), sparsity))

    def _size(self, part: Part) -> int:
        return sum(self._space.weights[key].numel for key in part.keys)
