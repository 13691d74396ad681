"""Computing each layer once for a batch, although calibration runs its block several times.

Queries, keys and values only feed the attention's last layer, and an MLP's first layers only feed
its last. Once that layer's input is cached, later passes skip the layers that feed it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from bitkiln.model.walk.capture import Captured, LayerGroup
from bitkiln.model.walk.replay import BatchState, Replay

Feeders = Mapping[str, Sequence[str]]
"""By layer, the layers whose outputs go to it and nowhere else."""


class Shortcuts(TorchFunctionMode):
    """The layer inputs and outputs that one batch has cached in the loaded block."""

    def __init__(self, replay: Replay, feeders: Feeders) -> None:
        super().__init__()
        self._find, self._feeders = replay.skeleton.module.get_submodule, feeders
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._shapes: dict[str, tuple[torch.Size, torch.dtype]] = {}
        self._skipping = False

    def keep_from(self, captured: Captured) -> None:
        for layer, feeders in self._feeders.items():
            self._outputs[layer] = captured.outputs[layer]
            for path in feeders:
                self._shapes[path] = captured.outputs[path].shape, captured.outputs[path].dtype

    @contextmanager
    def taken(self, changing: Collection[str] = ()) -> Iterator[None]:
        """Use the cache for one pass, which must stop at a layer that is `changing`."""
        self._skipping = False
        with ExitStack() as stack:
            for layer, feeders in self._feeders.items():
                kept = layer in self._inputs or layer in self._outputs
                for path in feeders:
                    stack.enter_context(self._wrapped(path, partial(self._feed, path, kept)))
                keep = partial(self._keep, layer)
                stack.enter_context(self._find(layer).register_forward_pre_hook(keep))
                take = partial(self._take, layer, layer in changing)
                stack.enter_context(self._wrapped(layer, take))
            with self:
                yield

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self._skipping and func is scaled_dot_product_attention and len(args) > 2:
            return args[0].new_zeros(*args[0].shape[:-1], args[2].shape[-1])
        return func(*args, **kwargs or {})

    def _feed(self, path: str, kept: bool, forward: Callable[..., Tensor], given: Tensor) -> Tensor:
        self._skipping = kept
        if kept:
            shape, dtype = self._shapes[path]
            return given.new_zeros(shape, dtype=dtype)
        output = forward(given)
        self._shapes[path] = output.shape, output.dtype
        return output

    def _keep(self, path: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._skipping = False
        if path not in self._outputs:
            self._inputs.setdefault(path, args[0])

    def _take(
        self, path: str, changing: bool, forward: Callable[..., Tensor], given: Tensor
    ) -> Tensor:
        if changing:
            return forward(self._inputs[path])
        if path not in self._outputs:
            self._outputs[path] = forward(self._inputs.pop(path))
        return self._outputs[path].clone()

    @contextmanager
    def _wrapped(self, path: str, wrapper: Callable[..., Tensor]) -> Iterator[None]:
        layer = self._find(path)
        vars(layer)["forward"] = partial(wrapper, forward := layer.forward)
        try:
            yield
        finally:
            vars(layer)["forward"] = forward


def find_feeders(
    replay: Replay, state: BatchState, whole: Captured, groups: Sequence[LayerGroup]
) -> Feeders:
    """Try each group as the next one's feeders. `whole` is a plain pass over `state`."""

    def plain(path: str) -> bool:
        alone = len(whole.arguments[path]) == whole.calls[path] == 1
        return alone and path in replay.skeleton.linears and path in whole.outputs

    found: dict[str, Sequence[str]] = {}
    for earlier, later in pairwise(groups):
        feeders, (layer, *others) = earlier.layers, later.layers
        if others or feeders[0] in found or not all(map(plain, (*feeders, layer))):
            continue
        shortcuts = Shortcuts(replay, {layer: feeders})
        shortcuts.keep_from(whole)
        with shortcuts.taken():
            short = replay.step(state)
        assert whole.state
        if all(map(torch.equal, short.tensors(), whole.state.tensors())):
            found[layer] = feeders
    return found
