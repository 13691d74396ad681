"""Capturing the inputs and outputs of one block's layers while it runs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitkiln.model.walk.replay import BatchState, Replay, StopPass, first_tensor


@dataclass
class Captured:
    """Each watched module's first call, in the order of the calls."""

    arguments: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)
    state: BatchState | None = None
    """The batch's state after the pass."""

    def input(self, path: str) -> Tensor:
        """One token to a row."""
        return first_tensor(self.arguments[path]).flatten(0, -2).float()

    def output(self, path: str) -> Tensor:
        return self.outputs[path].flatten(0, -2).float()


@dataclass(frozen=True)
class LayerGroup:
    """Layers that read the same input."""

    layers: tuple[str, ...]
    stream: tuple[str, ...] = ()
    """If the layer adds to the residual stream: all layers that have so far, itself included."""


def watch(
    replay: Replay,
    state: BatchState,
    paths: Iterable[str],
    before: str = "",
    after: str = "",
    outputs: bool = True,
) -> Captured:
    """Run the loaded block, stopping `before` or `after` a module if one is named."""
    captured = Captured()

    def enter(path: str, module: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        captured.arguments.setdefault(path, (*args, *kwargs.values()))
        captured.calls[path] += 1
        if path == before:
            raise StopPass

    def leave(path: str, module: nn.Module, args: Any, output: Any) -> None:
        if outputs and isinstance(output, Tensor):
            # A copy, since the model may go on to add to it in place.
            captured.outputs.setdefault(path, output if path == after else output.clone())
        if path == after:
            raise StopPass

    with ExitStack() as hooks:
        for path in dict.fromkeys(paths):
            module = replay.skeleton.module.get_submodule(path)
            hooks.enter_context(
                module.register_forward_pre_hook(partial(enter, path), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(partial(leave, path)))
        captured.state = replay.step(state)
    return captured


def watch_all(replay: Replay, index: int, state: BatchState, layers: Iterable[str]) -> Captured:
    """One pass that watches the block, `layers`, and every leaf module."""
    block = replay.blocks[index]
    modules = replay.skeleton.module.get_submodule(block).named_modules(prefix=block)
    leaves = [path for path, module in modules if not list(module.children())]
    return watch(replay, state, [block, *leaves, *layers])


def find_groups(
    replay: Replay, index: int, captured: Captured, layers: Iterable[str]
) -> list[LayerGroup]:
    """Group a block's layers by what `watch_all` saw. Layers that never ran are left out."""
    block, wanted = replay.blocks[index], set(layers)
    assert captured.state
    inputs = {
        path: args[0]
        for path, args in captured.arguments.items()
        if args and isinstance(args[0], Tensor)
    }
    sums = [*inputs.values(), replay.hidden(captured.state, index)]
    stream, writers = captured.input(block), []
    others: dict[str, Tensor] = {}
    groups: dict[object, list[str]] = {}
    streams: dict[str, tuple[str, ...]] = {}
    for path, value in inputs.items():
        if (
            path in replay.skeleton.linears
            # Llama 4's router is a linear layer that returns a pair.
            and path in captured.outputs
            and (output := captured.output(path)).shape == stream.shape
        ):
            if added := _added_with(path, stream, output, others, sums):
                stream = sum(map(captured.output, added), stream)
                writers += added
                streams[path] = tuple(writers)
                others.clear()
            else:
                others[path] = output
        if path in wanted:
            shares = path in replay.skeleton.linears and path not in streams
            groups.setdefault((value.data_ptr(), value.shape) if shares else path, []).append(path)
    return [LayerGroup(tuple(paths), streams.get(paths[0], ())) for paths in groups.values()]


def _added_with(
    path: str, stream: Tensor, output: Tensor, others: dict[str, Tensor], sums: list[Tensor]
) -> list[str]:
    """The layers whose outputs reach the stream when this one's does, if it does.

    Where attention and MLP run side by side, as in GPT-NeoX, it is added with one of `others`.
    """
    candidates = [
        found for found in sums if found.numel() == stream.numel() and found.is_floating_point()
    ]

    def miss(update: Tensor) -> float:
        total = (stream + update).reshape(-1)
        distances = (torch.dist(found.reshape(-1).float(), total) for found in candidates)
        return min((float((far / update.norm()).nan_to_num(1)) for far in distances), default=1)

    if miss(output) < 1e-3:
        return [path]
    # Two outputs may be added to each other first, and in bf16.
    best, other = min(((miss(output + v), name) for name, v in others.items()), default=(1, ""))
    return [other, path] if best < 1e-2 else []
