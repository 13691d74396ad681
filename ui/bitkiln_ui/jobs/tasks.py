"""The engine's work as a job's process does it. Only that process imports the engine."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.outlook import Outlook
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln.records.results.comparison import Answer, Comparison
from bitkiln.records.results.inspection import Inspection
from bitkiln.records.results.report import Report
from bitkiln_ui.jobs.messages import Line, Outcome

T = TypeVar("T")

OUTPUT_FOLDER = "bitkiln-output"


@dataclass(frozen=True)
class Plotted(Generic[T]):
    """The plot travels as bytes: a file could be served to another visitor."""

    record: T
    png: bytes | None


@dataclass(frozen=True)
class Preview:
    """`types` are those that fit the source, and may be known even where there is no plan."""

    outlook: Outlook | None = None
    types: tuple[str, ...] = ()
    refusal: Outcome | None = None


def plan(request: Request, zero_gpu: bool, line: Line) -> Plan:
    from bitkiln.commands import quantize as pipeline

    return pipeline.preview(_placed(request), "cuda" if zero_gpu else None)


def preview(request: Request, zero_gpu: bool, line: Line) -> Preview:
    try:
        found = _look_ahead(request, zero_gpu)
    except BitkilnError as error:
        if not isinstance(error, Interrupted):
            with suppress(BitkilnError):
                dense = Recipe(type="none", revision=request.recipe.revision)
                bare = Request(
                    source=request.source, recipes=(dense,), access=request.access, push=""
                )
                types = _look_ahead(bare, zero_gpu).plan.types
                return Preview(None, types, Outcome.of(error, request.access.token))
        raise
    return Preview(found, found.plan.types)


def take_back(folder: Path, token: str, line: Line) -> None:
    from bitkiln.job import destinations

    destinations.take_back(folder, Access(token))


def quantize(request: Request, zero_gpu: bool, line: Line) -> Outcome:
    from bitkiln.commands import quantize as pipeline
    from bitkiln.job.destinations import stamp_of
    from bitkiln.storage.hub.waits import waits_shown

    if line.checks:
        with waits_shown(line.send, patient=False):
            outlook = _look_ahead(request, zero_gpu)
        line.send(outlook)
    report = pipeline.run(_placed(request), line.send, line.gpu if zero_gpu else None, line.claimed)
    stamp = stamp_of((own.commit, own.private, own.path) for own in (report, *report.others))
    return Outcome(_plotted(report), stamp=stamp)


def _plotted(report: Report) -> Plotted[Report]:
    from bitkiln.output.plots import plot_layers, plot_sizes

    quality = report.quality
    if report.others:
        scored = [r for r in (report, *report.others) if r.quality and r.quality.ran]
        return Plotted(report, _png(plot_sizes, scored) if scored else None)
    return Plotted(report, _png(plot_layers, quality) if quality and quality.layers else None)


def inspect(source: str, access: Access, line: Line, **options: Any) -> Inspection:
    from bitkiln.commands.inspect.summary import inspect_source

    return inspect_source(source, access, emit=line.send, **options)


def compare(
    original: str, others: Sequence[str], access: Access, line: Line, **options: Any
) -> Plotted[Comparison]:
    from bitkiln.commands.compare import compare_models
    from bitkiln.output.plots import plot_comparison

    found = compare_models(original, others, access, emit=line.send, **options)
    return Plotted(found, _png(plot_comparison, found.results))


def generate(
    sources: Sequence[str], prompt: str, access: Access, line: Line, **options: Any
) -> list[Answer]:
    from bitkiln.commands.generate import answer_prompt

    return answer_prompt(sources, prompt, access, emit=line.send, **options)


def _look_ahead(request: Request, zero_gpu: bool) -> Outlook:
    from bitkiln.commands.quantize import look_ahead

    return look_ahead(_placed(request), "cuda" if zero_gpu else None)


def _placed(request: Request) -> Request:
    """A request that names no place gets a folder, named like the repo that it would have made."""
    if request.push is not None or request.out:
        return request
    return replace(request, out_under=Path(OUTPUT_FOLDER).absolute())


def _png(draw: Callable[[T, Path], None], figures: T) -> bytes | None:
    # The model is published by now, and a full disk must not hide its link.
    with suppress(OSError), tempfile.TemporaryDirectory() as folder:
        draw(figures, path := Path(folder, "plot.png"))
        return path.read_bytes()
    return None
