"""Measuring the written files against the source. It never makes a job fail."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from bitkiln.evaluation.as_run import with_tower
from bitkiln.evaluation.bookmark import Bookmark, OutOfTime, drop_bookmark
from bitkiln.evaluation.denoising import score_denoising
from bitkiln.evaluation.pictures import score_pictures
from bitkiln.evaluation.score import score_text, score_weights
from bitkiln.evaluation.summary import summarized
from bitkiln.evaluation.task import score_task
from bitkiln.formats.reading.checkpoint import open_checkpoint
from bitkiln.formats.reading.source import Model, Source, Whole
from bitkiln.inputs.saved import measuring_samples, measuring_windows
from bitkiln.part import Deadline, Part
from bitkiln.records import tasks
from bitkiln.records.errors import OUT_OF_GPU_MEMORY, GpuFailed
from bitkiln.records.events import Event
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.quality import Quality
from bitkiln.source.open import open_model, open_source
from bitkiln.source.repos import Repos
from bitkiln.source.side_files import write_side_files
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.prefixed import Prefixed


@dataclass(frozen=True)
class Measured:
    quality: Quality | None
    problem: str | None = None


def measure(
    parts: Sequence[Part], device: torch.device, deadline: Deadline, *, on_gpu: bool
) -> Iterator[Event]:
    """The original runs once for all types. If that fails, the CPU tries each alone.

    A GPU leaves a bookmark when it fails, or when the deadline is near.
    """
    first, qualities = parts[0], []
    alike = all(w.plan.task and w.plan.task == first.plan.task for w in parts)
    if on_gpu:
        qualities = yield from _on_gpu(parts, device, Bookmark(deadline))
        if not qualities:
            return
    elif parts[1:] and alike:
        with suppress(Exception):
            qualities = yield from _run(parts, device, Bookmark())
    for number, part in enumerate(parts):
        if qualities:
            quality = summarized(qualities[number], part.plan.baseline)
            part.mark_done("measure", Measured(quality))
        else:
            yield from _measure_alone(part, device)
        drop_bookmark(part)


def _on_gpu(
    parts: Sequence[Part], device: torch.device, bookmark: Bookmark
) -> Generator[Event, None, list[Quality]]:
    try:
        return (yield from _run(parts, device, bookmark, on_gpu=True))
    except OutOfTime:
        bookmark.save(parts)
        return []
    except Exception as error:
        # A broken GPU may not give its tensors back.
        with suppress(Exception):
            bookmark.save(parts)
        if "out of memory" in str(error):
            raise GpuFailed(OUT_OF_GPU_MEMORY) from error
        raise GpuFailed(f"Measuring failed on the GPU ({type(error).__name__}).") from error


def _run(
    parts: Sequence[Part], device: torch.device, bookmark: Bookmark, on_gpu: bool = False
) -> Generator[Event, None, list[Quality]]:
    part, written = parts[0], []
    for own in parts:
        output = open_written(own)
        assert isinstance(output, Model)
        written.append(own.to_run(output, own.plan.recipe.name))
    source = part.to_run(part.model)
    bookmark.load(parts, device)
    if not part.plan.measures_text:
        samples = measuring_samples(part)
        return (yield from score_task(source, written, samples, device, bookmark))
    text = measuring_windows(part)
    stride = min(part.plan.measure_stride, max(len(text["windows"]) // 2, 1))
    text = {name: rows[::stride] for name, rows in text.items()}
    qualities = yield from score_text(
        source, written, text["windows"], device, bookmark, text.get("subjects")
    )
    if part.plan.task != tasks.VISION_LANGUAGE.name:
        return qualities
    try:
        samples = measuring_samples(part)
        pairs = zip(parts, written, strict=True)
        written = [with_tower(source, w) if own.format.keeps_tower else w for own, w in pairs]
        return (yield from score_pictures(source, written, qualities, samples, device, bookmark))
    except Exception as error:
        if on_gpu:
            raise
        note = f"The model could not be run on a picture: {cause_of(error, part)}"
        return [replace(quality, notes=(*quality.notes, note)) for quality in qualities]


def open_written(part: Part) -> Source:
    recipe = Recipe(trust_remote_code=part.plan.recipe.trust_remote_code)
    return open_source(Repos(FolderRepo(part.output)), recipe, pickles=False)


def _measure_alone(part: Part, device: torch.device) -> Iterator[Event]:
    try:
        if isinstance(part.source, Whole):
            quality = yield from _measure_pipeline(part, part.source)
        else:
            quality = yield from _best_measure(part, open_written(part), device)
        measured = Measured(summarized(quality, part.plan.baseline))
    except Exception as error:
        measured = Measured(None, f"Quality could not be measured: {cause_of(error, part)}")
    part.mark_done("measure", measured)


def _measure_pipeline(part: Part, source: Whole) -> Generator[Event, None, Quality]:
    repo, written = FolderRepo(part.output), {}
    for name in (name for name in source.large if f"{name}/config.json" in repo.files):
        checkpoint = open_checkpoint(repo, pickles=False, folder=f"{name}/")
        written[name] = open_model(Repos(repo), checkpoint, Recipe(), pickles=False)
    tensors = Prefixed({name: model.tensors for name, model in written.items()})
    quality = yield from score_weights(source.tensors, tensors, _changed(part))
    if not (part.plan.pipeline and part.plan.pipeline.denoises):
        return quality
    try:
        write_side_files(part.repos, source, folder := part.folder / "side-files")
        error = yield from score_denoising(source, written, folder)
    except Exception as failure:
        return replace(
            quality, notes=(f"The pipeline could not be run: {cause_of(failure, part)}",)
        )
    return replace(quality, prediction_error=error)


def _changed(part: Part) -> list[str]:
    dense = [weight for weight in part.plan.weights if weight.linear and weight.output_bytes]
    return [weight.key for weight in part.plan.quantized or dense]


def _best_measure(
    part: Part, written: Source, device: torch.device
) -> Generator[Event, None, Quality]:
    notes: tuple[str, ...] = ()
    if (part.plan.task or part.plan.measures_text) and isinstance(written, Model):
        try:
            (quality,) = yield from _run([part], device, Bookmark())
            return quality
        except Exception as error:
            reads = tasks.TASKS.get(part.plan.task, tasks.TEXT).reads
            notes = (f"The model could not be run on {reads}: {cause_of(error, part)}",)
    quality = yield from score_weights(part.source.tensors, written.tensors, _changed(part))
    return replace(quality, notes=notes)


def cause_of(error: Exception, part: Part) -> str:
    """The error as one line without local paths, for the card."""
    text = " ".join(str(error).replace(str(part.folder), "").split())
    return text[:300] or type(error).__name__
