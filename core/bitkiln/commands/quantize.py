"""One job, from a request to a published model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from bitkiln.job.destinations import Destinations, push_notes
from bitkiln.job.progress import Progress
from bitkiln.job.stages import Gpu, Job, estimate, run_stages
from bitkiln.job.workspace_setup import open_variants, usable_disk
from bitkiln.output.report import planned_files
from bitkiln.planning.resources import AUTO_MEASURE_SECONDS, choose_device
from bitkiln.planning.several import Output, make_plans, outputs_of
from bitkiln.records.events import Emit, Event, ignore, relay
from bitkiln.records.plan import Plan
from bitkiln.records.request import Request
from bitkiln.records.results.report import Report
from bitkiln.records.wording import human_seconds
from bitkiln.source.locate import open_repos
from bitkiln.storage.disk import full_disk_interrupts
from bitkiln.storage.hub.waits import waits_shown
from bitkiln.storage.publish.hub import default_repo_name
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
    outputs = outputs_of(request, repos)
    destinations = Destinations.of_each(outputs, repos, request)
    disk = usable_disk(request, destinations[0])
    outputs = [_measured_like_siblings(output, destinations) for output in outputs]
    corpus = calibration_corpus(request.calibrating)
    plan = make_plans(request, outputs, repos, "cuda" if gpu else device, disk, estimate, corpus)
    card_notes = destinations[0].card_notes()
    plan = Plan.of_all([replace(own, notes=own.notes + card_notes) for own in plan.variants])
    for found in destinations:
        own = (own for own in plan.variants if own.recipe.type in found.types)
        if found.folder:
            found.folder.check_names([name for each in own for name in planned_files(each)])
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


@full_disk_interrupts()
def preview(request: Request, device: str | None = None) -> Plan:
    """The plan that `run` would follow. `device` names one that this process cannot see."""
    recipe, device = request.recipe, device or choose_device(request.device)
    repos = open_repos(request.source, request.access, recipe.revision, recipe.adapter)
    outputs = outputs_of(request, repos)
    corpus = calibration_corpus(request.calibrating)
    plan = make_plans(request, outputs, repos, device, usable_disk(request, None), estimate, corpus)
    notes = dict.fromkeys(note for output in outputs for note in push_notes(output, repos))
    return replace(plan, notes=(*notes, *plan.notes))


def default_folder(request: Request) -> str:
    """Named like the repo that the request would make."""
    recipe = request.recipe
    repos = open_repos(request.source, request.access, recipe.revision, recipe.adapter)
    first, *others = outputs_of(request, repos)
    named = repos.model if recipe.adapter else repos.all[-1]
    return default_repo_name(named.name, "quants" if others else first.label)


def _measured_like_siblings(output: Output, destinations: Sequence[Destinations]) -> Output:
    """A type that joins a table of measured ones is measured, unless the user says not."""
    found = next(d for d in destinations if output.request.recipe.type in d.types)
    listed = found.siblings.listed if found.siblings else ()
    if output.request.measure is None and any(report.quality for report in listed):
        return replace(output, request=replace(output.request, measure=True))
    return output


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
