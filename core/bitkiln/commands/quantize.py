"""One job, from a request to a published model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from bitkiln.job.destinations import Destinations, push_notes
from bitkiln.job.progress import Progress
from bitkiln.job.stages import Gpu, Job, estimate, run_stages
from bitkiln.job.workspace_setup import open_workspace, usable_disk
from bitkiln.output.report import planned_files
from bitkiln.planning.plan import make_plan
from bitkiln.planning.resources import AUTO_MEASURE_SECONDS, choose_device
from bitkiln.records.events import Emit, Event, ignore, relay
from bitkiln.records.plan import Plan
from bitkiln.records.report import Report
from bitkiln.records.request import Request
from bitkiln.records.wording import human_seconds
from bitkiln.source.locate import open_repos
from bitkiln.storage.disk import full_disk_interrupts
from bitkiln.storage.hub.waits import waits_shown
from bitkiln.text.corpus import calibration_corpus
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
    recipe, device = request.recipe, "cpu" if gpu else choose_device(request.device)
    repos = open_repos(request.source, request.access, recipe.revision, recipe.adapter)
    destinations = Destinations(request, repos)
    disk = usable_disk(request, destinations)
    plan = make_plan(request, repos, "cuda" if gpu else device, disk, estimate)
    corpus = calibration_corpus(request)
    if destinations.folder:
        destinations.folder.check_names(planned_files(plan))
    card_notes = destinations.card_notes()
    plan = replace(plan, notes=plan.notes + card_notes)
    for note in destinations.visibility_warnings() + card_notes:
        emit(Event("plan", note, notice=True))
    with open_workspace(request, repos, destinations, plan, corpus, emit, claimed) as workspace:
        progress = Progress(workspace.plan, emit)
        job = Job(
            workspace,
            torch.device(device),
            destinations=destinations,
            corpus=corpus,
            emit=progress,
            gpu=None if workspace.plan.streamed else gpu,
            on_refusal=partial(_go_on_with_cpu, workspace, request, progress),
        )
        with waits_shown(progress), destinations.reserved():
            relay(run_stages(job), progress)
    assert job.report
    return job.report


@full_disk_interrupts()
def preview(request: Request, device: str | None = None) -> Plan:
    """The plan that `run` would follow. `device` names one that this process cannot see."""
    recipe, device = request.recipe, device or choose_device(request.device)
    repos = open_repos(request.source, request.access, recipe.revision, recipe.adapter)
    plan = make_plan(request, repos, device, usable_disk(request, None), estimate)
    calibration_corpus(request)
    return replace(plan, notes=push_notes(request, repos) + plan.notes)


def _go_on_with_cpu(
    workspace: Workspace, request: Request, progress: Progress, refusal: str
) -> None:
    plan = replace(workspace.plan, device="cpu")
    slow = request.measure is None and plan.measure and plan.cpu.measure > AUTO_MEASURE_SECONDS
    workspace.plan = replace(plan, measure=False) if slow else plan
    progress.switch(workspace.plan)
    message = (
        f"{refusal} The job goes on from the same point on the CPU, with the same method: about "
        f"{human_seconds(progress.seconds_left)} more."
    )
    progress(Event("plan", message + " Quality will not be measured." * slow, notice=True))
