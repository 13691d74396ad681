"""Measuring the written files against the source. It never makes a job fail."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from bitkiln.evaluation.bookmark import Bookmark, OutOfTime, drop_bookmark
from bitkiln.evaluation.pictures import score_pictures
from bitkiln.evaluation.score import score_text, score_weights
from bitkiln.evaluation.task import score_task
from bitkiln.evaluation.tokens import measuring_samples, measuring_windows
from bitkiln.formats.reading.source import Model, Source
from bitkiln.records import tasks
from bitkiln.records.errors import OUT_OF_GPU_MEMORY, GpuFailed
from bitkiln.records.events import Event
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.quality import Quality, summarized
from bitkiln.source.open import open_source
from bitkiln.source.repos import Repos
from bitkiln.storage.repo import FolderRepo
from bitkiln.workspace import Deadline, Workspace


@dataclass(frozen=True)
class Measured:
    quality: Quality | None
    problem: str | None = None


def measure(
    workspaces: Sequence[Workspace], device: torch.device, deadline: Deadline, *, on_gpu: bool
) -> Iterator[Event]:
    """The original runs once for all types. If that fails, the CPU tries each alone.

    A GPU leaves a bookmark when it fails, or when the deadline is near.
    """
    first, qualities = workspaces[0], []
    alike = all(w.plan.task and w.plan.task == first.plan.task for w in workspaces)
    if on_gpu:
        qualities = yield from _on_gpu(workspaces, device, Bookmark(deadline))
        if not qualities:
            return
    elif workspaces[1:] and alike:
        with suppress(Exception):
            qualities = yield from _run(workspaces, device, Bookmark())
    for number, workspace in enumerate(workspaces):
        if qualities:
            quality = summarized(qualities[number], workspace.plan.baseline)
            workspace.mark_done("measure", Measured(quality))
        else:
            yield from _measure_alone(workspace, device)
        drop_bookmark(workspace)


def _on_gpu(
    workspaces: Sequence[Workspace], device: torch.device, bookmark: Bookmark
) -> Generator[Event, None, list[Quality]]:
    try:
        return (yield from _run(workspaces, device, bookmark, on_gpu=True))
    except OutOfTime:
        bookmark.save(workspaces)
        return []
    except Exception as error:
        # A broken GPU may not give its tensors back.
        with suppress(Exception):
            bookmark.save(workspaces)
        if "out of memory" in str(error):
            raise GpuFailed(OUT_OF_GPU_MEMORY) from error
        raise GpuFailed(f"Measuring failed on the GPU ({type(error).__name__}).") from error


def _run(
    workspaces: Sequence[Workspace], device: torch.device, bookmark: Bookmark, on_gpu: bool = False
) -> Generator[Event, None, list[Quality]]:
    workspace, written = workspaces[0], []
    for own in workspaces:
        output = open_written(own)
        assert isinstance(output, Model)
        written.append(own.to_run(output, own.plan.recipe.name))
    source = workspace.to_run(workspace.model)
    bookmark.load(workspaces, device)
    if not workspace.plan.measures_text:
        samples = measuring_samples(workspace)
        return (yield from score_task(source, written, samples, device, bookmark))
    windows = measuring_windows(workspace)
    qualities = yield from score_text(source, written, windows, device, bookmark)
    if workspace.plan.task != tasks.VISION_LANGUAGE.name:
        return qualities
    try:
        samples = measuring_samples(workspace)
        return (yield from score_pictures(source, written, qualities, samples, device, bookmark))
    except Exception as error:
        if on_gpu:
            raise
        note = f"The model could not be run on a picture: {_cause(error, workspace)}"
        return [replace(quality, notes=(*quality.notes, note)) for quality in qualities]


def open_written(workspace: Workspace) -> Source:
    recipe = Recipe(trust_remote_code=workspace.plan.recipe.trust_remote_code)
    return open_source(Repos(FolderRepo(workspace.output)), recipe, pickles=False)


def _measure_alone(workspace: Workspace, device: torch.device) -> Iterator[Event]:
    try:
        quality = yield from _best_measure(workspace, open_written(workspace), device)
        measured = Measured(summarized(quality, workspace.plan.baseline))
    except Exception as error:
        measured = Measured(None, f"Quality could not be measured: {_cause(error, workspace)}")
    workspace.mark_done("measure", measured)


def _best_measure(
    workspace: Workspace, written: Source, device: torch.device
) -> Generator[Event, None, Quality]:
    notes: tuple[str, ...] = ()
    if (workspace.plan.task or workspace.plan.measures_text) and isinstance(written, Model):
        try:
            (quality,) = yield from _run([workspace], device, Bookmark())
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
