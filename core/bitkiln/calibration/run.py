"""Calibrating block after block, by either method, with checkpoints to resume from."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import torch

from bitkiln.calibration.batches import calibration_batches
from bitkiln.calibration.block import BlockSolver, LastPass, Streams, windows_per_batch
from bitkiln.calibration.head import solve_outside
from bitkiln.calibration.matrices import Solved
from bitkiln.calibration.quick import solve_block
from bitkiln.calibration.weights import BlockWeights
from bitkiln.evaluation.pictures import accept_embedded
from bitkiln.formats.encoder import Encoder
from bitkiln.inputs.saved import first_tokens
from bitkiln.model.skeleton import Skeleton, within
from bitkiln.model.walk.replay import BatchState, Replay
from bitkiln.part import Deadline, Part
from bitkiln.records.events import Event
from bitkiln.records.plan import Weight
from bitkiln.records.results.report import Calibration
from bitkiln.storage.tensors.safetensors import write_tensors

STREAMS = "streams.pt"
_SAVE_EVERY_SECONDS = 20


class _Walk:
    """The state of one type's calibration."""

    def __init__(self, part: Part, replay: Replay, start: int, streams: Streams) -> None:
        self.part = part
        self.encoder = Encoder(part.format, part.plan.quantized, replay.device)
        self.start, self.streams = start, streams
        weights, blocks = part.plan.quantized, replay.blocks
        self.outside = [w for w in weights if not any(within(w.module, block) for block in blocks)]

    def weights_in(self, block: str) -> list[Weight]:
        """Omits weights that will be stored dense, since they leave no error to cancel."""
        inside = (w for w in self.part.plan.quantized if within(w.module, block))
        return [weight for weight in inside if self.encoder.revised(weight).codec]


def calibrate(parts: Sequence[Part], device: torch.device, deadline: Deadline) -> Iterator[Event]:
    """Stops between blocks when the deadline is near, having done at least one.

    Several types go through each block together, so that the original runs once for each text.
    """
    source = parts[0].to_run(parts[0].model)
    replay = Replay(Skeleton(source.config, code=source.code), source.tensors, device)
    if replay.skeleton.language_model:
        accept_embedded(replay.skeleton)
    walks = []
    for part in parts:
        walks.append(_Walk(part, replay, *(yield from _resume(part, replay))))
    quick = parts[0].plan.recipe.method == "quick"
    total, saved = len(replay.blocks), time.monotonic()
    for index in range(min(walk.start for walk in walks), total):
        began, active = time.monotonic(), [walk for walk in walks if walk.start <= index]
        for _ in (_solve_quickly if quick else _solve_block)(replay, index, active):
            yield Event(
                stage="calibrate", message=f"block {index + 1} of {total}", done=index, total=total
            )
        out_of_time = not deadline.allows(time.monotonic() - began + 1)
        more = index + 1 < total or any(walk.outside for walk in walks)
        if more and (out_of_time or time.monotonic() - saved > _SAVE_EVERY_SECONDS):
            for walk in active:
                _save(walk.part, index + 1, walk.streams)
            saved = time.monotonic()
            if out_of_time:
                return
    for walk in walks:
        began, solved = time.monotonic(), Solved()
        for _ in solve_outside(replay, walk.outside, walk.encoder, walk.streams, solved):
            yield Event(
                stage="calibrate",
                message="the embeddings and the head",
                done=total - 0.5,
                total=total,
            )
        _store(walk.part, "outside", solved)
        _finish(walk.part, [*map(str, range(total)), "outside"])
        later = walks[walks.index(walk) + 1 :]
        if any(w.outside for w in later) and not deadline.allows(time.monotonic() - began + 1):
            for waiting in later:
                _save(waiting.part, total, waiting.streams)
            return
    yield Event(stage="calibrate", message=f"block {total} of {total}", done=total, total=total)


def _solve_block(replay: Replay, index: int, walks: Sequence[_Walk]) -> Iterator[None]:
    block = replay.blocks[index]
    with replay.loaded(index):
        solvers = [
            BlockSolver(replay, index, walk.weights_in(block), walk.encoder, walk.streams, shared)
            for walk, shared in zip(walks, _shared_passes(walks), strict=True)
        ]
        for _ in zip_longest(*(solver.run() for solver in solvers)):
            yield
    for walk, solver in zip(walks, solvers, strict=True):
        _store(walk.part, str(index), solver.solved)


def _solve_quickly(replay: Replay, index: int, walks: Sequence[_Walk]) -> Iterator[None]:
    blocks, states = (
        [BlockWeights(replay, walk.encoder) for walk in walks],
        walks[0].streams.original,
    )
    weights = (walk.weights_in(replay.blocks[index]) for walk in walks)
    with replay.loaded(index):
        yield from solve_block(replay, states, list(zip(blocks, weights, strict=True)))
    for walk, block in zip(walks, blocks, strict=True):
        walk.streams.original = list(states)
        _store(walk.part, str(index), block.solved)


def _shared_passes(walks: Sequence[_Walk]) -> list[LastPass | None]:
    """Walks over the same tokens share a cache. Formats take different amounts of text."""
    firsts = [
        next(other for other in walks if other is walk or other.streams.same_inputs(walk.streams))
        for walk in walks
    ]
    passes: dict[_Walk, LastPass] = {first: {} for first in firsts if firsts.count(first) > 1}
    return list(map(passes.get, firsts))


def _resume(part: Part, replay: Replay) -> Generator[Event, None, tuple[int, Streams]]:
    if (part.folder / STREAMS).exists():
        state = torch.load(part.folder / STREAMS, map_location=replay.device, weights_only=True)
        if all(part.is_done(f"block-{index}") for index in range(state["block"])):
            sides = ([BatchState(**batch) for batch in side] for side in state["streams"])
            return state["block"], Streams(*sides)
    size = partial(windows_per_batch, part.plan.quantized, device=replay.device)
    batches = yield from calibration_batches(part, size, replay.device)
    states = [BatchState(batch) for batch in batches]
    if part.plan.recipe.method != "quick":
        return 0, Streams(states, list(states))
    if (firsts := first_tokens(part)) is not None:
        states.append(BatchState({"input_ids": firsts.to(replay.device)}))
    return 0, Streams(states, [])


def _save(part: Part, block: int, streams: Streams) -> None:
    sides = [[vars(state) for state in side] for side in (streams.original, streams.quantized)]
    part.save_state("streams", STREAMS, {"block": block, "streams": sides})


def _store(part: Part, name: str, solved: Solved) -> None:
    write_tensors(path := part.solved / f"{name}.safetensors", solved.tensors)
    record = Calibration(
        text="",
        tokens=0,
        starved_experts=solved.starved_experts,
        fallback_layers=tuple(solved.fallback_layers),
    )
    part.mark_done(f"block-{name}", record, [path])


def _finish(part: Part, names: list[str]) -> None:
    blocks = [found for name in names if (found := part.load_mark(f"block-{name}", Calibration))]
    text = part.load_mark("text", Calibration)
    assert text
    whole = replace(
        text,
        starved_experts=sum(block.starved_experts for block in blocks),
        fallback_layers=tuple(layer for block in blocks for layer in block.fallback_layers),
    )
    part.mark_done("calibrate", whole)
    part.marks.forget("streams")
    (part.folder / STREAMS).unlink(missing_ok=True)
