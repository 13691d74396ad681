"""One job, from a request to a published model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from bitkiln.job.outlook import outlook_of, plan_job
from bitkiln.job.progress import Progress
from bitkiln.job.stages import Gpu, Job, run_stages
from bitkiln.job.workspace_setup import open_variants
from bitkiln.planning.resources import AUTO_MEASURE_SECONDS, choose_device
from bitkiln.records.events import Emit, Event, ignore, relay
from bitkiln.records.plan import Outlook, Plan
from bitkiln.records.request import Request
from bitkiln.records.results.report import Report
from bitkiln.records.wording import human_seconds
from bitkiln.storage.disk import full_disk_interrupts
from bitkiln.storage.hub.waits import waits_shown
from bitkiln.workspace import Workspace


@full_disk_interrupts()
def run(
    request: Request,
    emit: Emit = ignore,
    gpu: Gpu | None = None,
    claimed: Callable[[Path], None] = lambda folder: None,
) -> Report:
    """Plan, open the job's folder, and run the stages. `claimed` is told that folder."""
    with waits_shown(emit):
        return _run(request, emit, gpu, claimed)


def _run(request: Request, emit: Emit, gpu: Gpu | None, claimed: Callable[[Path], None]) -> Report:
    emit(Event("plan", "reading the config and the headers"))
    device = "cpu" if gpu else choose_device(request.device)
    planned = plan_job(request, "cuda" if gpu else device)
    request, repos, corpus = planned.request, planned.repos, planned.corpus
    destinations = planned.destinations
    card_notes = destinations[0].card_notes()
    plan = Plan.of_all(
        [replace(own, notes=own.notes + card_notes) for own in planned.plan.variants]
    )
    warnings = (note for found in destinations for note in found.visibility_warnings())
    for note in dict.fromkeys([*warnings, *card_notes]):
        emit(Event("plan", note, notice=True))
    with open_variants(request, repos, destinations, plan, corpus, emit, claimed) as variants:
        workspaces = [variant.workspace for variant in variants]
        progress = Progress(Plan.of_all([workspace.plan for workspace in workspaces]), emit)
        job = Job(
            variants,
            torch.device(device),
            corpus=corpus,
            max_kl=request.goal.max_kl,
            emit=progress,
            gpu=None if workspaces[0].plan.streamed else gpu,
            on_refusal=partial(_go_on_with_cpu, workspaces, request, progress),
        )
        with waits_shown(progress), ExitStack() as reservations:
            for found in destinations:
                reservations.enter_context(found.reserved())
            relay(run_stages(job), progress)
    first, *others = (variant.report for variant in variants if variant.report)
    return replace(first, others=tuple(others))


def preview(request: Request, device: str | None = None) -> Plan:
    """The plan that `run` would follow. A destination that it would refuse is the first note."""
    found = look_ahead(request, device)
    if not found.problem:
        return found.plan
    return replace(found.plan, notes=(found.problem.message, *found.plan.notes))


@full_disk_interrupts()
def look_ahead(request: Request, device: str | None = None) -> Outlook:
    """`device` names one that this process cannot see."""
    return outlook_of(plan_job(request, device or choose_device(request.device), preview=True))


def _go_on_with_cpu(
    workspaces: Sequence[Workspace], request: Request, progress: Progress, refusal: str
) -> None:
    slow = request.measure is None and any(
        w.plan.measure and w.plan.cpu.measure > AUTO_MEASURE_SECONDS for w in workspaces
    )
    for workspace in workspaces:
        measure = workspace.plan.measure and not slow
        workspace.plan = replace(workspace.plan, device="cpu", measure=measure)
    progress.switch(Plan.of_all([workspace.plan for workspace in workspaces]))
    message = (
        f"{refusal} The job goes on from the same point on the CPU, with the same method: about "
        f"{human_seconds(progress.seconds_left)} more."
    )
    progress(Event("plan", message + " Quality will not be measured." * slow, notice=True))
