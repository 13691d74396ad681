"""Measuring the written files against the source. It never makes a job fail."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

import torch

from bitkiln.evaluation.score import score_text, score_weights
from bitkiln.output.prepare import measuring_windows
from bitkiln.records.events import Event
from bitkiln.records.quality import Quality
from bitkiln.records.recipe import Recipe
from bitkiln.source.open import Component, Repos, Source, open_source
from bitkiln.storage.repo import FolderRepo
from bitkiln.workspace import Workspace


@dataclass(frozen=True)
class Measured:
    quality: Quality | None
    problem: str | None = None


def measure(space: Workspace, device: torch.device) -> Iterator[Event]:
    if not space.plan.measure or space.has("measure"):
        return
    try:
        recipe = Recipe(trust_remote_code=space.plan.recipe.trust_remote_code)
        written = open_source(Repos(FolderRepo(space.output)), recipe, pickles=False)
        measured = Measured((yield from _best_measure(space, written, device)))
    except Exception as error:
        measured = Measured(None, f"Quality could not be measured: {_cause(error, space)}")
    space.remember("measure", measured)


def _best_measure(
    space: Workspace, written: Source | Component, device: torch.device
) -> Generator[Event, None, Quality]:
    notes: tuple[str, ...] = ()
    if space.plan.measures_text and isinstance(written, Source):
        try:
            (quality,) = yield from score_text(
                space.transformers_source, [written], measuring_windows(space), device
            )
            return quality
        except Exception as error:
            notes = (f"The model could not be run on text: {_cause(error, space)}",)
    changed = space.plan.quantized or [w for w in space.plan.weights if w.linear and w.output_bytes]
    quality = yield from score_weights(
        space.source.tensors, written.tensors, [w.key for w in changed]
    )
    return replace(quality, notes=notes)


def _cause(error: Exception, space: Workspace) -> str:
    """Fit for the card: one line, and no path of this machine."""
    text = " ".join(str(error).replace(str(space.folder), "").split())
    return text[:300] or type(error).__name__
