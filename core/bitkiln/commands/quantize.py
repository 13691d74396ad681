"""One job, from a request to a published model."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from bitkiln.job.fall_back import fall_back
from bitkiln.job.outlook import Planned, outlook_of, plan_job
from bitkiln.job.progress import Progress
from bitkiln.job.runner import Gpu, Job
from bitkiln.job.stages import run_stages
from bitkiln.job.workspace_setup import open_variants
from bitkiln.planning.devices import Card, card_of
from bitkiln.planning.resources import choose_device
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Emit, Event, ignore, relay
from bitkiln.records.limits import limits
from bitkiln.records.plan import Outlook, Plan
from bitkiln.records.request import Request
from bitkiln.records.results.report import Report
from bitkiln.storage.disk import full_disk_interrupts
from bitkiln.storage.hub.waits import waits_shown
from bitkiln.workspace import Deadline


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
    limit = Deadline(3600 * limits().max_job_hours * request.access.hosted or math.inf)
    planned = plan_job(request, _card(request, "cuda" if gpu else None))
    try:
        return _follow(planned, emit, gpu, claimed, limit)
    except BitkilnError as error:
        if places := [place for found in planned.destinations for place in found.published]:
            said = f" Already published: {', '.join(places)}."
            raise type(error)(error.message, said, about=error.about) from None
        raise


def _follow(
    planned: Planned,
    emit: Emit,
    gpu: Gpu | None,
    claimed: Callable[[Path], None],
    limit: Deadline,
) -> Report:
    request, repos, corpus = planned.request, planned.repos, planned.corpus
    destinations = planned.destinations
    card_notes = destinations[0].card_notes()
    plan = Plan.of_all(
        [replace(own, notes=own.notes + card_notes) for own in planned.plan.variants]
    )
    warnings = (note for found in destinations for note in found.visibility_warnings())
    for note in dict.fromkeys([*warnings, *card_notes]):
        emit(Event("plan", note, notice=True))
    for place in (place for found in destinations for place in found.published):
        emit(Event.of_publishing(place))
    with open_variants(request, repos, destinations, plan, corpus, emit, claimed) as variants:
        workspaces = [variant.workspace for variant in variants]
        progress = Progress(Plan.of_all([workspace.plan for workspace in workspaces]), emit)
        job = Job(
            variants,
            torch.device("cuda"),
            corpus=corpus,
            goal=request.goal,
            emit=progress,
            gpu=gpu,
            on_refusal=partial(fall_back, workspaces, request, progress, limit),
        )
        with waits_shown(progress), ExitStack() as reservations:
            for found in destinations:
                reservations.enter_context(found.reserved(plan))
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
    """`device` names one that is lent, and that this process cannot see."""
    return outlook_of(plan_job(request, _card(request, device), preview=True))


def _card(request: Request, lent: str | None) -> Card | None:
    return card_of(lent or choose_device(request.device), lent=bool(lent))
