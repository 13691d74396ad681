"""Running a model with one block in memory.

The model's own `forward` is replayed for every block, so each gets the masks, positions and other
arguments that it would get in a whole pass. Finished blocks return their saved output.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitkiln.compat.torch import parameter_slots, tree_leaves
from bitkiln.compat.transformers import fill_buffers, load_into
from bitkiln.model import experts
from bitkiln.model.names import Names
from bitkiln.model.roles import Roles
from bitkiln.model.skeleton import Skeleton, within
from bitkiln.model.stacks import unsplit
from bitkiln.numerics.dtypes import checked_cast
from bitkiln.numerics.matmul import linear
from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.tensors.source import TensorSource

_LOGIT_ROWS, _ALL = 512, slice(0, None)


class StopPass(BaseException):
    """Ends a forward pass early. Not an Exception, so that a model's own code cannot catch it."""


@dataclass(frozen=True)
class BatchState:
    """One batch's inputs, and its hidden states after the last finished block."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Any] = field(default_factory=dict)
    """The last finished block's output in each stack."""
    shared: dict[str, dict[Any, Any]] = field(default_factory=dict)
    """What blocks left in dict arguments: Gemma 3n passes keys and values on that way."""

    def tensors(self) -> list[Tensor]:
        return [t for t in tree_leaves([self.outputs, self.shared]) if isinstance(t, Tensor)]


def text_blocks(skeleton: Skeleton, towers: bool = False) -> list[str]:
    """The blocks that the model's main input passes through, in order."""
    roles = Roles(skeleton)
    stacks = [stack for stack in skeleton.stacks if towers or not roles.in_tower(stack + ".")]
    # CLIP defines its text half first, and runs it last.
    stacks.sort(key=lambda stack: not within(stack, "vision_model"))
    sizes = {stack: len(skeleton.module.get_submodule(stack)) for stack in stacks}
    return [f"{stack}.{index}" for stack in stacks for index in range(sizes[stack])]


class Replay:
    """Modifies `skeleton`, which must be in fp32 and not shared."""

    def __init__(
        self, skeleton: Skeleton, tensors: TensorSource, device: torch.device, towers: bool = False
    ) -> None:
        self.skeleton = skeleton
        self.device = device
        self.blocks = text_blocks(skeleton, towers)
        self._tensors = unsplit(tensors)
        self._model = skeleton.module
        self._names = Names(skeleton, self._tensors.infos)
        self._current = len(self.blocks)
        self._visited = 0
        self._tracking = False
        self._state = BatchState({})
        fill_buffers(self._model, device)
        for index, path in enumerate(self.blocks):
            block = self._model.get_submodule(path)
            block.forward = partial(self._visit, index, block.forward)
        for layer in skeleton.linears.values():
            if type(layer) is nn.Linear:
                vars(layer)["forward"] = partial(_fast_forward, layer)
        for module in filter(experts.has_plain_forward, self._model.modules()):
            vars(module)["forward"] = partial(experts.forward, module)
        roles = Roles(skeleton)
        self._load(
            lambda path: (
                not any(within(path, block) for block in self.blocks)
                and (towers or not roles.in_tower(path.rpartition(".")[0]))
            )
        )
        # A model reports its first parameter's device, and that may be a tower's. This empty
        # placeholder fails on any real use.
        path, first = next(self._model.named_parameters())
        if first.is_meta:
            self._set(path, nn.Parameter(torch.empty(0, device=device), requires_grad=False))

    def path_of(self, key: str) -> str:
        return self._names.paths[key]

    def stack_of(self, index: int) -> str:
        return self.blocks[index].rpartition(".")[0]

    @contextmanager
    def loaded(self, index: int) -> Iterator[nn.Module]:
        """Hold block `index` in memory, and make it the one that `step` runs."""
        block = self._model.get_submodule(self.blocks[index])
        empty = [(module, dict(parameter_slots(module))) for module in block.modules()]
        self._load(lambda path: within(path, self.blocks[index]))
        self._current = index
        try:
            yield block
        finally:
            self._current = len(self.blocks)
            for module, parameters in empty:
                parameter_slots(module).update(parameters)

    def step(self, state: BatchState) -> BatchState:
        """Run the loaded block. If a hook raises `StopPass` first, `state` comes back as it was."""
        with suppress(StopPass):
            self.output(state)
            raise self._out_of_order(self._current)
        state, self._state = self._state, BatchState({})
        return state

    def logit_rows(self, length: int) -> list[slice]:
        """Runs of positions whose logits fit in memory, if the model can give some alone."""
        apart = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        step = _LOGIT_ROWS if apart and length > _LOGIT_ROWS else 0
        return (
            [slice(at, min(at + step, length)) for at in range(0, length, step)] if step else [_ALL]
        )

    def logits(self, state: BatchState, rows: slice = _ALL) -> Tensor:
        """The model's output for a state that has passed every block."""
        if rows != _ALL:
            kept = torch.arange(rows.start, rows.stop, device=self.device)
            state = replace(state, inputs=state.inputs | {"logits_to_keep": kept})
        logits: Tensor = self.output(state).logits
        return logits

    def first_output(self, state: BatchState) -> Tensor:
        """The first output of any model: its logits, or its last hidden states."""
        return first_tensor(self.output(state))

    def output(self, state: BatchState) -> Any:
        """The model's whole output for a state that has passed every block."""
        self._state, self._visited = state, 0
        with torch.set_grad_enabled(self._tracking):
            return self._model(**state.inputs, use_cache=False, return_dict=True)

    def hidden(self, state: BatchState, index: int) -> Tensor:
        """The hidden states that block `index` has just left in `state`."""
        return first_tensor(state.outputs[self.stack_of(index)])

    def share_weights(self, other: "Replay") -> None:
        """Hold one copy of what the two models have in common outside their blocks."""
        theirs = dict(other._model.named_parameters(remove_duplicate=False))
        for path, mine in self._model.named_parameters():
            same = theirs.get(path)
            if same is not None and not (mine.is_meta or same.is_meta) and torch.equal(mine, same):
                mine.data = same.data

    def _visit(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index != self._visited:
            raise self._out_of_order(self._visited)
        self._visited += 1
        state, stack = self._state, self.stack_of(index)
        if index < self._current:
            return state.outputs[stack]
        named = {str(position): value for position, value in enumerate(args)} | kwargs
        shared = {name: value for name, value in named.items() if isinstance(value, MutableMapping)}
        for name, mapping in shared.items():
            mapping.update(state.shared.get(name, {}))
        # A block may change its input in place, and the saved one is needed again.
        if args and isinstance(args[0], Tensor):
            args = (args[0].clone(), *args[1:])
        outputs = state.outputs | {stack: _widened(forward(*args, **kwargs))}
        self._state = replace(
            state, outputs=outputs, shared={n: dict(m) for n, m in shared.items()}
        )
        raise StopPass

    def _out_of_order(self, index: int) -> BitkilnError:
        block = self.blocks[min(index, len(self.blocks) - 1)]
        return BitkilnError(
            f"{self.skeleton.architecture} does not run {block} exactly once and in turn, "
            "so it cannot be run one block at a time. ",
            Use("method", "nearest"),
            ".",
        )

    def _load(self, wanted: Callable[[str], bool]) -> None:
        tensors = {}
        for key, path in self._names.paths.items():
            if wanted(path):
                # Moved in its stored dtype, so that a GPU does the cast to fp32.
                tensor = self._tensors.read(key).to(self.device)
                tensors[key] = (
                    checked_cast(tensor, "F32", key) if tensor.is_floating_point() else tensor
                )
        load_into(self._model, tensors, self.device)
        self._model.requires_grad_(False)
        for pair in self.skeleton.ties.items():
            tied = sorted(pair, key=lambda path: self._model.get_parameter_or_buffer(path).is_meta)
            held, other = (self._model.get_parameter_or_buffer(path) for path in tied)
            if other.is_meta and not held.is_meta:
                self._set(tied[1], held)

    def _set(self, path: str, value: Tensor) -> None:
        owner, _, name = path.rpartition(".")
        setattr(self._model.get_submodule(owner), name, value)


def first_tensor(value: Any) -> Tensor:
    while not isinstance(value, Tensor):
        value = next(iter(value.values() if isinstance(value, Mapping) else value))
    return value


def _widened(output: Any) -> Any:
    """A block in bf16 may hand a mask on, as T5's do, to one that runs in fp32."""
    if isinstance(output, tuple):
        return tuple(map(_widened, output))
    return output.float() if getattr(output, "dtype", None) == torch.bfloat16 else output


def _fast_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias)
