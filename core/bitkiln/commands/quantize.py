"""One job, from a request to a published model."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from bitkiln.job.fall_back import fall_back
from bitkiln.job.job import Job
from bitkiln.job.planning import outlook_of, plan_job
from bitkiln.job.progress import Progress
from bitkiln.job.runner import LendGpu, Run
from bitkiln.job.stages import run_stages
from bitkiln.job.work_folder import open_parts
from bitkiln.part import Deadline
from bitkiln.planning.cost.devices import choose_device, gpu_of, gpu_problem
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Emit, Event, ignore, relay
from bitkiln.records.limits import limits
from bitkiln.records.outlook import Outlook
from bitkiln.records.plan import Plan
from bitkiln.records.request import Request
from bitkiln.records.results.report import Report
from bitkiln.storage.disk import full_disk_interrupts
from bitkiln.storage.hub.waits import waits_shown


@full_disk_interrupts()
def run(
    request: Request,
    emit: Emit = ignore,
    gpu: LendGpu | None = None,
    claimed: Callable[[Path], None] = lambda folder: None,
) -> Report:
    """Plan, open the job's folder, and run the stages. `claimed` is told that folder."""
    with waits_shown(emit):
        emit(Event(stage="plan", message="reading the config and the headers"))
        limit = Deadline(3600 * limits().max_job_hours * request.access.hosted or math.inf)
        job = _planned(request, "cuda" if gpu else None)
        try:
            _run(_announced(job, emit), emit, gpu, claimed, limit)
        except BitkilnError as error:
            if not job.published:
                raise
            said = f" Already published: {', '.join(job.published)}."
            raise type(error)(error.message, said, about=error.about) from None
    return job.report()


def _announced(job: Job, emit: Emit) -> Job:
    """Tell what the choices cost, and what the destinations will not take or already have."""
    places = [output.destinations for output in job.outputs if output.destinations]
    card_notes = places[0].card_notes()
    warnings = (note for own in places for note in own.visibility_warnings())
    for note in dict.fromkeys([*job.warnings, *warnings, *card_notes]):
        emit(Event(stage="plan", message=note, notice=True))
    for place in job.published:
        emit(Event.of_publishing(place))
    return replace(job, plans=[replace(own, notes=own.notes + card_notes) for own in job.plans])


def _run(
    job: Job, emit: Emit, gpu: LendGpu | None, claimed: Callable[[Path], None], limit: Deadline
) -> None:
    with open_parts(job, emit, claimed) as parts:
        progress = Progress([part.plan for part in parts], emit)
        on_refusal = partial(fall_back, parts, job.request, progress, limit)
        run = Run(
            parts, torch.device("cuda"), job=job, emit=progress, gpu=gpu, on_refusal=on_refusal
        )
        with waits_shown(progress), ExitStack() as reservations:
            for output in job.outputs:
                assert output.destinations
                reservations.enter_context(output.destinations.reserved())
                output.check(job.plans)
            relay(run_stages(run), progress)


def preview(request: Request, device: str | None = None) -> Plan:
    """The plan that `run` would follow. A destination that it would refuse is the first note."""
    found = look_ahead(request, device)
    if not found.problem:
        return found.plan
    return replace(found.plan, notes=(found.problem.message, *found.plan.notes))


@full_disk_interrupts()
def look_ahead(request: Request, device: str | None = None) -> Outlook:
    """`device` names one that is lent, and that this process cannot see."""
    return outlook_of(_planned(request, device, preview=True))


def _planned(request: Request, lent: str | None, *, preview: bool = False) -> Job:
    gpu = gpu_of(lent or choose_device(request.device), lent=bool(lent))
    problem = not (gpu or lent or request.device == "cpu") and gpu_problem()
    warnings = (f"The job runs on the CPU, because {problem}.",) * bool(problem)
    job = plan_job(request, gpu, preview=preview)
    return replace(job, warnings=(*job.warnings, *warnings))
