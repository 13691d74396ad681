"""One job, from a request to a published model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from bitkiln.calibration.run import calibrate
from bitkiln.evaluation.measure import measure
from bitkiln.job import transfers
from bitkiln.job.destinations import Targets
from bitkiln.job.progress import Clock
from bitkiln.job.stages import Gpu, lend_out
from bitkiln.job.workspace_setup import usable_disk, workspace
from bitkiln.output.prepare import prepare
from bitkiln.output.report import planned_files, write_report
from bitkiln.output.verify import verify
from bitkiln.planning.resources import AUTO_MEASURE_SECONDS
from bitkiln.records.events import Emit, Event, ignore, relay
from bitkiln.records.plan import Plan
from bitkiln.records.report import Report
from bitkiln.records.request import Request
from bitkiln.records.wording import human_seconds
from bitkiln.source.locate import calibration_corpus, choose_device, open_repos, plan_request
from bitkiln.storage.disk import full_disk_interrupts
from bitkiln.workspace import Deadline, Workspace


@full_disk_interrupts()
def run(
    request: Request,
    emit: Emit = ignore,
    gpu: Gpu | None = None,
    claimed: Callable[[Path], None] = lambda folder: None,
) -> Report:
    """Each step skips what the job's folder shows to be finished, by an earlier run or by `gpu`."""
    emit(Event("plan", "reading the config and the headers"))
    recipe, device = request.recipe, torch.device("cpu" if gpu else choose_device(request.device))
    repos = open_repos(request.source, request.access, recipe.revision, recipe.adapter)
    targets = Targets(request, repos)
    plan = plan_request(
        request, repos, "cuda" if gpu else device.type, usable_disk(request, targets)
    )
    corpus = calibration_corpus(request)
    if targets.folder:
        targets.folder.check_names(planned_files(plan))
    with (
        workspace(request, repos, targets, plan, corpus, emit, claimed) as space,
        targets.reserved(),
    ):
        clock = Clock(space.plan, emit)
        gpu = None if space.plan.streamed else gpu
        prepare(space, corpus)
        transfers.fetch(space, clock, everything=bool(gpu or corpus))
        if gpu and (refusal := lend_out(space, gpu, clock)):
            _go_on_with_cpu(space, request, clock, refusal)
        relay(calibrate(space, device, Deadline()), clock)
        transfers.write_parts(space, device, targets, clock)
        clock(Event("verify", "checking every tensor against the config"))
        verify(space)
        relay(measure(space, device), clock)
        clock(Event("card", "writing the model card"))
        report = write_report(space, targets.location)
        clock(Event("publish", "saving" if targets.hub is None else "committing", 1, 1))
        return targets.publish(space, report)


@full_disk_interrupts()
def preview(request: Request, device: str | None = None) -> Plan:
    """The plan that `run` would follow. `device` names one that this process cannot see."""
    recipe = request.recipe
    repos = open_repos(request.source, request.access, recipe.revision, recipe.adapter)
    plan = plan_request(
        request, repos, device or choose_device(request.device), usable_disk(request, None)
    )
    calibration_corpus(request)
    return plan


def _go_on_with_cpu(space: Workspace, request: Request, clock: Clock, refusal: str) -> None:
    plan = replace(space.plan, device="cpu")
    slow = request.measure is None and plan.measure and plan.cpu.measure > AUTO_MEASURE_SECONDS
    space.plan = replace(plan, measure=False) if slow else plan
    clock.switch(space.plan)
    message = (
        f"{refusal} The job goes on from the same point on the CPU, with the same method: about "
        f"{human_seconds(clock.seconds_left)} more."
    )
    clock(Event("plan", message + " Quality will not be measured." * slow, notice=True))
