"""Whole passes of a model, with each block loaded just while it runs.

Slower than a replay for many batches, but it can generate, and it runs a model's towers.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.replay import Replay
from bitkiln.storage.tensors.source import TensorSource

HELD_BYTES = 500_000_000
"""Generating runs a decoder once for each token, so this much of it stays loaded."""


class Stream(Replay):
    """`model` can be called as any other. Modifies `skeleton`, as `Replay` does."""

    def __init__(
        self, skeleton: Skeleton, tensors: TensorSource, device: torch.device, hold: int = 0
    ) -> None:
        super().__init__(skeleton, tensors, device, towers=True)
        self.model = skeleton.module
        self._room = hold
        self._held: set[int] = set()
        self._loaded = ExitStack()

    def _visit(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index not in self._held:
            block = self.model.get_submodule(self.blocks[index])
            size = sum(parameter.nbytes for parameter in block.parameters())
            if size > self._room or self.stack_of(index) != self.stack_of(-1):
                with self.loaded(index):
                    return forward(*args, **kwargs)
            self._loaded.enter_context(self.loaded(index))
            self._held.add(index)
            self._room -= size
        return forward(*args, **kwargs)
