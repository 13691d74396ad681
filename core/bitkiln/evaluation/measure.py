"""Measuring the written files against the source. It never makes a job fail."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from bitkiln.evaluation.pictures import score_pictures
from bitkiln.evaluation.score import score_text, score_weights
from bitkiln.evaluation.task import score_task
from bitkiln.evaluation.tokens import measuring_samples, measuring_windows
from bitkiln.formats.reading.source import Component, Source
from bitkiln.records import tasks
from bitkiln.records.events import Event
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.quality import Quality
from bitkiln.source.open import Repos, open_source
from bitkiln.storage.repo import FolderRepo
from bitkiln.workspace import Workspace


@dataclass(frozen=True)
class Measured:
    quality: Quality | None
    problem: str | None = None


def measure(workspaces: Sequence[Workspace], device: torch.device) -> Iterator[Event]:
    """The original runs once for all types. If that fails, each is tried alone."""
    first, qualities = workspaces[0], []
    if workspaces[1:] and all(w.plan.task and w.plan.task == first.plan.task for w in workspaces):
        with suppress(Exception):
            written = [found for w in workspaces if isinstance(found := _written(w), Source)]
            qualities = yield from _run(first, written, device)
    for number, workspace in enumerate(workspaces):
        if qualities:
            workspace.mark_done("measure", Measured(qualities[number]))
        else:
            yield from _measure_alone(workspace, device)


def _run(
    workspace: Workspace, written: Sequence[Source], device: torch.device
) -> Generator[Event, None, list[Quality]]:
    source = workspace.transformers_source
    if not workspace.plan.measures_text:
        return (yield from score_task(source, written, measuring_samples(workspace), device))
    qualities = yield from score_text(source, written, measuring_windows(workspace), device)
    if workspace.plan.task != tasks.VISION_LANGUAGE.name:
        return qualities
    try:
        samples = measuring_samples(workspace)
        return (yield from score_pictures(source, written, qualities, samples, device))
    except Exception as error:
        note = f"The model could not be run on a picture: {_cause(error, workspace)}"
        return [replace(quality, notes=(*quality.notes, note)) for quality in qualities]


def _written(workspace: Workspace) -> Source | Component:
    recipe = Recipe(trust_remote_code=workspace.plan.recipe.trust_remote_code)
    return open_source(Repos(FolderRepo(workspace.output)), recipe, pickles=False)


def _measure_alone(workspace: Workspace, device: torch.device) -> Iterator[Event]:
    try:
        measured = Measured((yield from _best_measure(workspace, _written(workspace), device)))
    except Exception as error:
        measured = Measured(None, f"Quality could not be measured: {_cause(error, workspace)}")
    workspace.mark_done("measure", measured)


def _best_measure(
    workspace: Workspace, written: Source | Component, device: torch.device
) -> Generator[Event, None, Quality]:
    notes: tuple[str, ...] = ()
    if (workspace.plan.task or workspace.plan.measures_text) and isinstance(written, Source):
        try:
            (quality,) = yield from _run(workspace, [written], device)
            return quality
        except Exception as error:
            reads = tasks.TASKS.get(workspace.plan.task, tasks.TEXT).reads
            notes = (f"The model could not be run on {reads}: {_cause(error, workspace)}",)
    changed = workspace.plan.quantized or [
        w for w in workspace.plan.weights if w.linear and w.output_bytes
    ]
    quality = yield from score_weights(
        workspace.source.tensors, written.tensors, [w.key for w in changed]
    )
    return replace(quality, notes=notes)


def _cause(error: Exception, workspace: Workspace) -> str:
    """Fit for the card: one line, and no path of this machine."""
    text = " ".join(str(error).replace(str(workspace.folder), "").split())
    return text[:300] or type(error).__name__
