"""The one list of a job's stages, and the runner that takes it on any device."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from bitkiln.calibration.run import calibrate, saved_state
from bitkiln.evaluation.measure import measure
from bitkiln.evaluation.tokens import save_calibration_windows
from bitkiln.job import transfers
from bitkiln.job.destinations import Destinations
from bitkiln.output.gate import check_kl
from bitkiln.output.report import write_reports
from bitkiln.output.verify import verify
from bitkiln.output.weights import PartWriter
from bitkiln.planning.estimate import Work
from bitkiln.planning.resources import memory_budget
from bitkiln.records.events import Emit, Event, ignore
from bitkiln.records.plan import Estimate
from bitkiln.records.results.report import Report
from bitkiln.source.side_files import write_side_files
from bitkiln.storage.text_files import write_json
from bitkiln.text.corpus import Corpus
from bitkiln.workspace import Deadline, Workspace

Gpu = Callable[[Path, float, Emit], str | None]
"""Runs `advance` on a folder somewhere else, given the estimated seconds of work that remain.

Returns None when that ran, and otherwise the reason why not.
"""


@dataclass
class Variant:
    """One type of a job. Without `destinations` it takes only the offline stages."""

    workspace: Workspace
    destinations: Destinations | None = None
    report: Report | None = None


Variants = Sequence[Variant]


@dataclass
class Job:
    variants: Variants
    device: torch.device
    deadline: Deadline = field(default_factory=Deadline)
    corpus: Corpus | None = None
    emit: Emit = ignore
    """For events from other threads."""
    gpu: Gpu | None = None
    on_refusal: Callable[[str], None] = lambda reason: None
    """Told why the CPU takes over from `gpu`."""
    max_kl: float | None = None

    def __post_init__(self) -> None:
        self.workspaces = [variant.workspace for variant in self.variants]
        self._start = self.position()

    def position(self) -> tuple[int, ...]:
        """Changes whenever work is saved."""
        parts = sum(w.is_done(part.file) for w in self.workspaces for part in w.plan.parts)
        return *map(saved_state, self.workspaces), parts, len(self.pending_offline())

    def pending_offline(self) -> list[tuple["Stage", Workspace]]:
        return [(s, w) for s in STAGES for w in self.workspaces if s.offline and s.pending(w)]

    def has_time(self, stage: str, workspaces: Sequence[Workspace], share: float = 1) -> bool:
        """Always true until this run has finished something, so every slice makes progress."""
        seconds = sum(w.plan.stages(self.device.type)[stage] for w in workspaces) * share
        return self.deadline.allows(seconds) or self.position() == self._start


@dataclass(frozen=True)
class Stage:
    name: str
    run: Callable[[Job, Variants], Iterable[Event] | None]
    """Takes the variants that it is pending for, as many at once as `together` gives it."""
    estimate: Callable[[Work], float] | None = None
    """A stage that has one is a field of `Estimate`, and the plan says whether it is wanted."""
    done: Callable[[Workspace], bool] | None = None
    """A stage that has one needs only the job's folder. The others are safe to repeat."""
    overlaps: bool = False
    """Whether it goes on side by side with the others that do, part by part."""
    together: Callable[[Job, Variants], list[Variants]] = lambda job, variants: [variants]

    @property
    def offline(self) -> bool:
        return self.done is not None

    def pending(self, workspace: Workspace) -> bool:
        wanted = not self.estimate or self.name in workspace.plan.stages()
        return wanted and not (self.done and self.done(workspace))


def run_stages(job: Job) -> Generator[Event, None, None]:
    """Skips what the folder shows to be finished, and stops when the deadline is near."""
    with _damage_named(job.workspaces):
        for stage in STAGES:
            if stage.offline and job.gpu:
                _run_on_gpu(job, job.gpu)
            able = (v for v in job.variants if stage.offline or v.destinations)
            pending = [variant for variant in able if stage.pending(variant.workspace)]
            groups = stage.together(job, pending) if pending else []
            for number, group in enumerate(groups):
                for event in stage.run(job, group) or ():
                    yield _within(event, group, number, len(groups))
                if stage.offline and any(stage.pending(variant.workspace) for variant in group):
                    _check(job.workspaces)
                    return


def advance(folder: Path, device: str, seconds: float) -> Generator[Event, None, None]:
    """One GPU slice: what fits in `seconds`, and at least one block or part."""
    deadline = Deadline(seconds)
    variants = [Variant(workspace) for workspace in Workspace.reopen(folder)]
    return run_stages(Job(variants, torch.device(device), deadline))


def estimate(work: Work) -> Estimate:
    return Estimate(**{stage.name: stage.estimate(work) for stage in STAGES if stage.estimate})


def _within(event: Event, group: Variants, number: int, count: int) -> Event:
    """A group's event, as a share of its whole stage."""
    if count == 1:
        return event
    names = ", ".join(variant.workspace.plan.recipe.type for variant in group)
    share = event.done / event.total if event.total else 0
    return replace(event, message=f"{names}: {event.message}", done=number + share, total=count)


@contextmanager
def _damage_named(workspaces: Sequence[Workspace]) -> Iterator[None]:
    """A file that changed under the job is the real cause of whatever failed next."""
    try:
        yield
    except Exception:
        _check(workspaces)
        raise
    finally:
        for workspace in workspaces:
            workspace.marks.settle_all()


def _check(workspaces: Sequence[Workspace]) -> None:
    for workspace in workspaces:
        workspace.marks.settle_all()
        workspace.marks.check()


def _run_on_gpu(job: Job, gpu: Gpu) -> None:
    """Slice after slice, until the offline stages are done or the CPU has to take over."""
    job.gpu = None
    while pending := job.pending_offline():
        before = job.position()
        left = sum(w.plan.stages("cuda").get(stage.name, 0) for stage, w in pending)
        try:
            refusal = gpu(job.workspaces[0].root, left, job.emit)
        finally:
            for workspace in job.workspaces:
                workspace.marks.reload()
        if not refusal and job.position() == before:
            refusal = "The GPU's time ran out before it finished anything."
        if refusal and job.pending_offline():
            job.on_refusal(refusal)
            return


def _one_by_one(job: Job, variants: Variants) -> list[Variants]:
    return [[variant] for variant in variants]


def _as_memory_allows(job: Job, variants: Variants) -> list[Variants]:
    """Types that walk the model together share the original's pass."""
    memory = torch.cuda.mem_get_info()[0] if job.device.type == "cuda" else memory_budget()
    size = max(memory // max(v.workspace.plan.memory_bytes + 1 for v in variants), 1)
    return [variants[start : start + size] for start in range(0, len(variants), size)]


def _by_destination(job: Job, variants: Variants) -> list[Variants]:
    places = dict.fromkeys(variant.destinations for variant in variants)
    return [[variant for variant in variants if variant.destinations is place] for place in places]


def _prepare(job: Job, variants: Variants) -> None:
    for workspace in job.workspaces:
        only = workspace.plan.side_files if workspace.plan.standalone else None
        names = write_side_files(workspace.repos, workspace.source, workspace.output, only)
        if workspace.plan.standalone:
            workspace.transformers_source.beside.fetch()
        else:
            write_json(workspace.output / "config.json", workspace.format.config(workspace.plan))
            names += ("config.json",)
        workspace.marks.watch("prepare", [workspace.output / name for name in names])
    save_calibration_windows(job.workspaces, job.corpus)


def _fetch(job: Job, variants: Variants) -> None:
    for workspace in job.workspaces:
        transfers.fetch(workspace, job.emit, everything=bool(job.gpu or job.corpus))


def _calibrate(job: Job, variants: Variants) -> Iterator[Event]:
    return calibrate([variant.workspace for variant in variants], job.device, job.deadline)


def _quantize(job: Job, variants: Variants) -> Iterator[Event]:
    """With destinations it also fetches and uploads each part, unless that is done."""
    workspace, destinations = variants[0].workspace, variants[0].destinations
    writer, parts = PartWriter(workspace, job.device), workspace.plan.parts
    moving = destinations and transfers.Transfers(workspace, destinations, job.emit)
    with moving.running() if moving else nullcontext(parts) as fetched:
        for part in fetched:
            if not job.has_time("quantize", [workspace], 1 / len(parts)):
                return
            yield from writer.write(part)


def _written(workspace: Workspace) -> bool:
    return all(workspace.is_done(part.file) for part in workspace.plan.parts)


def _verify(job: Job, variants: Variants) -> Iterator[Event]:
    yield Event("verify", "checking every tensor against the config")
    for variant in variants:
        verify(variant.workspace)


def _measure(job: Job, variants: Variants) -> Iterator[Event]:
    workspaces = [variant.workspace for variant in variants]
    # A slice that cannot take all types takes those that fit.
    while workspaces[1:] and not job.deadline.allows(
        sum(w.plan.stages(job.device.type)["measure"] for w in workspaces)
    ):
        workspaces.pop()
    if job.has_time("measure", workspaces):
        yield from measure(workspaces, job.device)


def _gate(job: Job, variants: Variants) -> None:
    for variant in variants:
        if job.max_kl:
            check_kl(variant.workspace, job.max_kl)


def _card(job: Job, variants: Variants) -> Iterator[Event]:
    workspaces, place = [variant.workspace for variant in variants], variants[0].destinations
    assert place
    yield Event("card", "writing the model card")
    reports = write_reports(workspaces, place.location, place.siblings)
    workspaces[0].marks.watch("card", workspaces[0].output.rglob("*"))
    for variant, report in zip(variants, reports, strict=True):
        variant.report = report


def _commit(job: Job, variants: Variants) -> Iterator[Event]:
    workspaces, place = [variant.workspace for variant in variants], variants[0].destinations
    assert place
    yield Event("publish", "committing" if place.hub else "saving", 1, 1, final=True)
    _check(workspaces)
    for workspace in workspaces:
        workspace.marks.unwatch()
    reports = place.publish(workspaces, [v.report for v in variants if v.report])
    for variant, report in zip(variants, reports, strict=True):
        variant.report = report


def _marked(name: str) -> Callable[[Workspace], bool]:
    return lambda workspace: workspace.is_done(name)


STAGES = (
    Stage("prepare", _prepare),
    Stage("fetch", _fetch, Work.fetch_seconds, overlaps=True),
    Stage(
        "calibrate",
        _calibrate,
        Work.calibrate_seconds,
        _marked("calibrate"),
        together=_as_memory_allows,
    ),
    Stage("quantize", _quantize, Work.quantize_seconds, _written, True, _one_by_one),
    # Uploads the parts that a GPU slice or an earlier run wrote.
    Stage("publish", _quantize, Work.upload_seconds, overlaps=True, together=_one_by_one),
    Stage("verify", _verify, done=_marked("verify")),
    Stage(
        "measure", _measure, Work.measure_seconds, _marked("measure"), together=_as_memory_allows
    ),
    Stage("gate", _gate),
    Stage("card", _card, together=_by_destination),
    Stage("commit", _commit, together=_by_destination),
)
