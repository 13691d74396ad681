"""The one list of a job's stages, and the runner that takes it on any device."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch

from bitkiln.calibration.run import calibrate, saved_state
from bitkiln.evaluation.measure import measure
from bitkiln.evaluation.tokens import save_calibration_windows
from bitkiln.job import transfers
from bitkiln.job.destinations import Destinations
from bitkiln.output.report import write_report
from bitkiln.output.verify import verify
from bitkiln.output.weights import PartWriter
from bitkiln.planning.estimate import Work
from bitkiln.records.events import Emit, Event, ignore
from bitkiln.records.plan import Estimate
from bitkiln.records.report import Report
from bitkiln.source.side_files import write_side_files
from bitkiln.storage.text_files import write_json
from bitkiln.text.corpus import Corpus
from bitkiln.workspace import Deadline, Workspace

Gpu = Callable[[Path, float, Emit], str | None]
"""Runs `advance` on a folder somewhere else, given the estimated seconds of work that remain.

Returns None when that ran, and otherwise the reason why not.
"""


@dataclass
class Job:
    """Without `destinations` it has no network and no token, and takes only the offline stages."""

    workspace: Workspace
    device: torch.device
    deadline: Deadline = field(default_factory=Deadline)
    destinations: Destinations | None = None
    corpus: Corpus | None = None
    emit: Emit = ignore
    """For events from other threads."""
    gpu: Gpu | None = None
    on_refusal: Callable[[str], None] = lambda reason: None
    """Told why the CPU takes over from `gpu`."""
    report: Report | None = None

    def __post_init__(self) -> None:
        self._start = self.position()

    def position(self) -> tuple[int, ...]:
        """Changes whenever work is saved."""
        parts = sum(self.workspace.is_done(part.file) for part in self.workspace.plan.parts)
        return saved_state(self.workspace), parts, len(self.pending_offline())

    def pending_offline(self) -> list["Stage"]:
        return [stage for stage in STAGES if stage.offline and stage.pending(self.workspace)]

    def has_time(self, stage: str, share: float = 1) -> bool:
        """Always true until this run has finished something, so every slice makes progress."""
        seconds = self.workspace.plan.stages(self.device.type)[stage] * share
        return self.deadline.allows(seconds) or self.position() == self._start


@dataclass(frozen=True)
class Stage:
    name: str
    run: Callable[[Job], Iterable[Event] | None]
    estimate: Callable[[Work], float] | None = None
    """A stage that has one is a field of `Estimate`, and the plan says whether it is wanted."""
    done: Callable[[Workspace], bool] | None = None
    """A stage that has one needs only the job's folder. The others are safe to repeat."""
    overlaps: bool = False
    """Whether it goes on side by side with the others that do, part by part."""

    @property
    def offline(self) -> bool:
        return self.done is not None

    def pending(self, workspace: Workspace) -> bool:
        wanted = not self.estimate or self.name in workspace.plan.stages()
        return wanted and not (self.done and self.done(workspace))


def run_stages(job: Job) -> Generator[Event, None, None]:
    """Skips what the folder shows to be finished, and stops when the deadline is near."""
    with _damage_named(job.workspace):
        for stage in STAGES:
            if stage.offline and job.gpu:
                _run_on_gpu(job, job.gpu)
            if stage.pending(job.workspace) and (stage.offline or job.destinations):
                yield from stage.run(job) or ()
                if stage.offline and stage.pending(job.workspace):
                    job.workspace.marks.check()
                    return


def advance(folder: Path, device: str, seconds: float) -> Generator[Event, None, None]:
    """One GPU slice: what fits in `seconds`, and at least one block or part."""
    deadline = Deadline(seconds)
    return run_stages(Job(Workspace.reopen(folder), torch.device(device), deadline))


def estimate(work: Work) -> Estimate:
    return Estimate(**{stage.name: stage.estimate(work) for stage in STAGES if stage.estimate})


@contextmanager
def _damage_named(workspace: Workspace) -> Iterator[None]:
    """A file that changed under the job is the real cause of whatever failed next."""
    try:
        yield
    except Exception:
        workspace.marks.check()
        raise
    finally:
        workspace.marks.settle_all()


def _run_on_gpu(job: Job, gpu: Gpu) -> None:
    """Slice after slice, until the offline stages are done or the CPU has to take over."""
    job.gpu, seconds = None, job.workspace.plan.stages("cuda")
    while pending := job.pending_offline():
        before, left = job.position(), sum(seconds.get(stage.name, 0) for stage in pending)
        try:
            refusal = gpu(job.workspace.folder, left, job.emit)
        finally:
            job.workspace.marks.reload()
        if not refusal and job.position() == before:
            refusal = "The GPU's time ran out before it finished anything."
        if refusal and job.pending_offline():
            job.on_refusal(refusal)
            return


def _prepare(job: Job) -> None:
    workspace = job.workspace
    only = workspace.plan.side_files if workspace.plan.standalone else None
    names = write_side_files(workspace.repos, workspace.source, workspace.output, only)
    if workspace.plan.standalone:
        workspace.transformers_source.beside.fetch()
    else:
        write_json(workspace.output / "config.json", workspace.format.config(workspace.plan))
        names += ("config.json",)
    workspace.marks.watch("prepare", [workspace.output / name for name in names])
    save_calibration_windows(workspace, job.corpus)


def _fetch(job: Job) -> None:
    transfers.fetch(job.workspace, job.emit, everything=bool(job.gpu or job.corpus))


def _calibrate(job: Job) -> Iterator[Event]:
    return calibrate(job.workspace, job.device, job.deadline)


def _quantize(job: Job) -> Iterator[Event]:
    """With destinations it also fetches and uploads each part, unless that is done."""
    workspace, parts = job.workspace, job.workspace.plan.parts
    writer = PartWriter(workspace, job.device)
    moving = job.destinations and transfers.Transfers(workspace, job.destinations, job.emit)
    with moving.running() if moving else nullcontext(parts) as fetched:
        for part in fetched:
            if not job.has_time("quantize", 1 / len(parts)):
                return
            yield from writer.write(part)


def _written(workspace: Workspace) -> bool:
    return all(workspace.is_done(part.file) for part in workspace.plan.parts)


def _verify(job: Job) -> Iterator[Event]:
    yield Event("verify", "checking every tensor against the config")
    verify(job.workspace)


def _measure(job: Job) -> Iterator[Event]:
    if job.has_time("measure"):
        yield from measure(job.workspace, job.device)


def _card(job: Job) -> Iterator[Event]:
    assert job.destinations
    yield Event("card", "writing the model card")
    job.report = write_report(job.workspace, job.destinations.location)
    job.workspace.marks.watch("card", job.workspace.output.rglob("*"))


def _commit(job: Job) -> Iterator[Event]:
    assert job.destinations and job.report
    yield Event("publish", "committing" if job.destinations.hub else "saving", 1, 1)
    job.workspace.marks.settle_all()
    job.workspace.marks.check()
    job.report = job.destinations.publish(job.workspace, job.report)


def _marked(name: str) -> Callable[[Workspace], bool]:
    return lambda workspace: workspace.is_done(name)


STAGES = (
    Stage("prepare", _prepare),
    Stage("fetch", _fetch, Work.fetch_seconds, overlaps=True),
    Stage("calibrate", _calibrate, Work.calibrate_seconds, _marked("calibrate")),
    Stage("quantize", _quantize, Work.quantize_seconds, _written, overlaps=True),
    # Uploads the parts that a GPU slice or an earlier run wrote.
    Stage("publish", _quantize, Work.upload_seconds, overlaps=True),
    Stage("verify", _verify, done=_marked("verify")),
    Stage("measure", _measure, Work.measure_seconds, _marked("measure")),
    Stage("card", _card),
    Stage("commit", _commit),
)
