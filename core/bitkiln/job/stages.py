"""The work that a GPU can do: from a job's folder, with no network and no token."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from bitkiln.calibration.run import calibrate, saved_state
from bitkiln.evaluation.measure import measure
from bitkiln.output.verify import verify
from bitkiln.output.weights import PartWriter
from bitkiln.records.events import Emit, Event
from bitkiln.workspace import Deadline, Workspace

Gpu = Callable[[Path, float, Emit], str | None]
"""Runs `advance` on a folder somewhere else, given the estimated seconds of work that remain.

Gives None when that ran, and otherwise the reason why not.
"""

_COMPUTED = ("calibrate", "quantize", "measure")


def advance(folder: Path, device: str, seconds: float) -> Iterator[Event]:
    """Do what fits in `seconds`, and at least one block or part. Call again for the rest."""
    deadline, space, target = Deadline(seconds), Workspace.reopen(folder), torch.device(device)
    before, plan = _progress(space), space.plan
    estimate = plan.cuda if device == "cuda" else plan.cpu

    def has_time(needed: float) -> bool:
        return deadline.allows(needed) or _progress(space) == before

    yield from calibrate(space, target, deadline)
    if plan.recipe.method == "calibrated" and not space.has("calibrate"):
        return
    writer = PartWriter(space, target)
    for part in plan.parts:
        if not has_time(estimate.quantize / len(plan.parts)):
            return
        yield from writer.write(part)
    verify(space)
    if has_time(estimate.measure):
        yield from measure(space, target)


def lend_out(space: Workspace, gpu: Gpu, emit: Emit) -> str | None:
    """Have `gpu` do slice after slice. Gives the reason if the CPU has to take over."""
    while pending := _pending(space):
        before = _progress(space)
        seconds = sum(space.plan.stages("cuda")[stage] for stage in pending)
        if refusal := gpu(space.folder, seconds, emit):
            return refusal if _pending(space) else None
        if _progress(space) == before:
            return "The GPU's time ran out before it finished anything."
    return None


def _pending(space: Workspace) -> list[str]:
    marks = {"quantize": "verify"}
    return [s for s in space.plan.stages() if s in _COMPUTED and not space.has(marks.get(s, s))]


def _progress(space: Workspace) -> tuple[int, ...]:
    parts = sum(space.has(part.file) for part in space.plan.parts)
    return saved_state(space), parts, len(_pending(space))
