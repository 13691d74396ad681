"""The stage that finds what each type of each tensor would add to the KL.

The model runs forward, and each block's input is kept on disk. Gradients then go from the head
down. Both passes hold one block at a time, and save after each.
"""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitkiln.calibration.batches import calibration_batches
from bitkiln.evaluation.pictures import accept_embedded
from bitkiln.formats.base import Codec
from bitkiln.inputs.text.windows import SENSITIVITY_TOKENS
from bitkiln.model import experts
from bitkiln.model.skeleton import Skeleton, within
from bitkiln.model.walk.backward import Backward, Gradients
from bitkiln.model.walk.replay import BatchState, first_tensor
from bitkiln.numerics.solver.kl import KlEstimator
from bitkiln.part import Deadline, Part
from bitkiln.planning.assign.mix import Mixer, label
from bitkiln.planning.assign.weights import decide
from bitkiln.records.events import Event

SENSITIVITY, GRADIENTS, INPUT = "sensitivity", "gradients", "input-"
_WINDOWS_PER_BATCH = 2
# Gradients of unrelated samples may be summed before they are squared.
_SUMS = 4
# Calibration does better than feedback within one layer predicts; see docs/sizes.md.
_LEFT_BY_CALIBRATION = 0.55


@dataclass(frozen=True)
class Sensitivities:
    costs: dict[str, dict[str, float]]
    problem: str = ""
    """Why `costs` is empty."""


def find_sensitivities(
    parts: Sequence[Part], device: torch.device, deadline: Deadline
) -> Iterator[Event]:
    """For sizes that share a format and method. Stops between blocks near the deadline."""
    walk, began = _Walk(parts, device), time.monotonic()
    try:
        for event in walk.run():
            if event:
                yield event
            elif not deadline.allows(time.monotonic() - began + 1):
                return
            else:
                began = time.monotonic()
        found = Sensitivities(walk.costs)
    except _NoGradient as error:
        found = Sensitivities({}, str(error))
    # The first part holds the saved states, so it is marked done last.
    for part in reversed(parts):
        part.mark_done(SENSITIVITY, found)
    walk.forget(GRADIENTS, *(n for n in parts[0].marks.names() if n.startswith(INPUT)))


def saved_share(part: Part, blocks: int) -> float:
    inputs = sum(name.startswith(INPUT) for name in part.marks.names()) / (blocks + 1)
    return 1 - 0.8 * inputs if part.is_done(GRADIENTS) else 0.2 * inputs


class _NoGradient(Exception):
    """A block works in place, or in a kernel of its own, or overflows."""


class _Walk:
    def __init__(self, parts: Sequence[Part], device: torch.device) -> None:
        self._part = first = parts[0]
        source = first.to_run(first.model)
        self._replay = replay = Backward(
            Skeleton(source.config, code=source.code), source.tensors, device
        )
        if replay.skeleton.language_model:
            accept_embedded(replay.skeleton)
        self._calibrated = first.plan.recipe.method != "nearest"
        self._codecs: dict[str, dict[str, Codec]] = {}
        for part in parts:
            for weight, codecs in Mixer(part.format, decide(part.format)).codecs().items():
                if not (path := part.model.names.paths.get(weight.key)):
                    continue
                # transformers may rearrange a tensor as it loads it.
                if self._matrix(path, replay.skeleton.tensors[path]).shape[1] == weight.matrix[1]:
                    self._codecs.setdefault(path, {}).update({label(c): c for c in codecs})
        self.costs: dict[str, dict[str, float]] = {}

    def run(self) -> Iterator[Event | None]:
        """Yields None after each save."""
        total, saved = len(self._replay.blocks), self._load(GRADIENTS)
        top, above = (saved["place"] - 1, saved["above"]) if saved else (total, None)
        self.costs = saved["costs"] if saved else {}
        yield from self._forward(top)
        for place in range(top, -1, -1):
            name = f"block {place + 1} of {total}" if place < total else "the head"
            event = Event(
                stage=SENSITIVITY,
                message=f"back through {name}",
                done=5 * total - 4 * place,
                total=5 * total + 4,
            )
            below: list[Gradients] = []
            for _ in self._step_back(place, above, below):
                yield event
            above = below
            self._save(GRADIENTS, {"place": place, "above": above, "costs": self.costs})
            self.forget(f"{INPUT}{place}")
            if place:
                yield None

    def forget(self, *names: str) -> None:
        self._part.marks.forget(*names)
        for name in names:
            (self._part.folder / f"{name}.pt").unlink(missing_ok=True)

    def _forward(self, top: int) -> Iterator[Event | None]:
        replay, total = self._replay, len(self._replay.blocks)
        for place in range(top + 1):
            if self._part.is_done(f"{INPUT}{place}"):
                continue
            if place:
                states, before = [], self._states(place - 1)
                with replay.loaded(place - 1):
                    for state in before:
                        states.append(replay.step(state))
                        yield Event(
                            stage=SENSITIVITY,
                            message=f"block {place} of {total}",
                            done=place,
                            total=5 * total + 4,
                        )
            else:
                batches = yield from calibration_batches(
                    self._part, lambda length: _WINDOWS_PER_BATCH, replay.device
                )
                step = max(sum(map(_tokens, batches)) // SENSITIVITY_TOKENS, 1)
                states = list(map(BatchState, batches[::step]))
            self._save(f"{INPUT}{place}", [vars(state) for state in states])
            yield None

    def _step_back(
        self, place: int, above: Sequence[Gradients] | None, below: list[Gradients]
    ) -> Iterator[None]:
        """Backpropagate through one block, or the head if `above` is None, into `below`."""
        replay, states = self._replay, self._states(place)
        estimators: dict[str, KlEstimator] = {}
        with replay.loaded(place) if above else nullcontext():
            named = replay.skeleton.module.named_parameters(remove_duplicate=False)
            held = {path: own for path, own in named if path in self._codecs and not own.is_meta}
            parameters, every = list(held.values()), -(-len(states) // _SUMS)
            for number, state in enumerate(states):
                with _gradient_faults():
                    if above:
                        below.append(replay.through_block(state, above[number], parameters))
                    else:
                        probe = partial(_probe, self._part.plan.measures_text, number)
                        below.append(replay.through_head(state, probe, parameters))
                if (number + 1) % every == 0 or state is states[-1]:
                    self._collect(place, held, estimators)
                yield
            tokens = sum(_tokens(state.inputs) for state in states)
            for path in list(estimators):
                self._add_costs(place, path, estimators.pop(path), tokens, held[path].numel())
                yield

    def _collect(
        self, place: int, held: Mapping[str, nn.Parameter], estimators: dict[str, KlEstimator]
    ) -> None:
        for path, parameter in held.items():
            if (gradient := parameter.grad) is None:
                continue
            parameter.grad = None
            if not gradient.sum().isfinite():
                raise _NoGradient(f"the gradient of {path} is not finite")
            if path not in estimators:
                estimators[path] = KlEstimator(
                    self._matrix(path, parameter.data), self._solved(place, path)
                )
            estimators[path].add(self._matrix(path, gradient))

    def _add_costs(
        self, place: int, path: str, estimator: KlEstimator, tokens: int, count: int
    ) -> None:
        estimate = estimator.finish(tokens, searched=self._calibrated)
        left = _LEFT_BY_CALIBRATION if self._solved(place, path) else 1
        costs = self.costs.setdefault(path, {})
        for name, codec in self._codecs[path].items():
            added = estimate(codec.grid)
            costs[name] = costs.get(name, 0) + left * added / count

    def _solved(self, place: int, path: str) -> bool:
        """Whether calibration will solve this weight. Outside the blocks, only the head is."""
        blocks = self._replay.blocks
        return self._calibrated and (place == len(blocks) or within(path, blocks[place]))

    def _matrix(self, path: str, tensor: Tensor) -> Tensor:
        """As [outputs, inputs]. A stack's outputs are those of all its experts."""
        skeleton = self._replay.skeleton
        if tensor.ndim == 3:
            turned = experts.stack_is_transposed(skeleton, path)
        else:
            turned = skeleton.is_transposed(path.rpartition(".")[0])
        return (tensor.mT if turned else tensor).flatten(0, -2)

    def _states(self, place: int) -> list[BatchState]:
        return [BatchState(**fields) for fields in self._load(f"{INPUT}{place}")]

    def _save(self, name: str, state: object) -> None:
        self._part.save_state(name, f"{name}.pt", state)

    def _load(self, name: str) -> Any:
        if not self._part.is_done(name):
            return None
        path = self._part.folder / f"{name}.pt"
        return torch.load(path, map_location=self._replay.device, weights_only=True)


@contextmanager
def _gradient_faults() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search("inplace|in-place|derivative|autograd", str(error)):
            raise
        raise _NoGradient("torch cannot differentiate this model") from None


def _tokens(inputs: Mapping[str, Tensor]) -> int:
    return first_tensor(inputs).shape[:2].numel()


def _probe(predicts_text: bool, seed: int, output: Any) -> tuple[Tensor, Tensor]:
    """A random gradient whose square is the KL's curvature, or that of a relative error."""
    seeded, values = torch.Generator().manual_seed(seed), first_tensor(output)
    if not predicts_text:
        noise = torch.randn(values.shape, generator=seeded, device="cpu").to(values)
        return values, noise / values.detach().square().sum(-1).mean().sqrt()
    chances = output.logits.detach().softmax(-1)
    draws = torch.rand(*chances.shape[:-1], 1, generator=seeded, device="cpu").to(chances)
    labels = torch.searchsorted(chances.cumsum(-1), draws).clamp(max=chances.shape[-1] - 1)
    return output.logits, chances.scatter_add_(-1, labels, -torch.ones_like(draws))
