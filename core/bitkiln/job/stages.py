"""The one list of a job's stages."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path

import torch

from bitkiln.calibration import sensitivity
from bitkiln.calibration.run import calibrate
from bitkiln.evaluation.bookmark import saved_share
from bitkiln.evaluation.measure import measure
from bitkiln.evaluation.tokens import save_calibration_windows
from bitkiln.job import decoding, transfers
from bitkiln.job.mixing import settle_mix
from bitkiln.job.runner import (
    Job,
    Stage,
    Variant,
    Variants,
    block_count,
    check_files,
    run_job,
    run_slice,
)
from bitkiln.output.gate import check_kl
from bitkiln.output.verify import verify
from bitkiln.output.weights import PartWriter
from bitkiln.planning.estimate import Work
from bitkiln.planning.resources import memory_budget
from bitkiln.records.events import Event, ignore
from bitkiln.records.plan import Estimate
from bitkiln.source.side_files import write_side_files
from bitkiln.storage.text_files import write_json
from bitkiln.workspace import Deadline, Workspace


def run_stages(job: Job) -> Generator[Event, None, None]:
    return run_job(job, STAGES)


def advance(folder: Path, device: str, seconds: float) -> Generator[Event, None, None]:
    """One GPU slice: what fits in `seconds`, and at least one block."""
    deadline = Deadline(seconds)
    variants = [Variant(workspace) for workspace in Workspace.reopen(folder)]
    return run_slice(Job(variants, torch.device(device), deadline), STAGES)


def estimate(work: Work) -> Estimate:
    return Estimate(**{stage.name: stage.estimate(work) for stage in STAGES if stage.estimate})


def _one_by_one(job: Job, variants: Variants) -> list[Variants]:
    return [[variant] for variant in variants]


def _as_memory_allows(job: Job, variants: Variants) -> list[Variants]:
    """Types that walk the model together share the original's pass."""
    memory, gpu = memory_budget(), variants[0].workspace.plan.gpu
    if job.on_gpu and gpu:
        # Each slice must form the same groups, and the CPU be able to take them over.
        memory = min(memory, gpu.memory) if gpu.lent else torch.cuda.mem_get_info()[0]
    size = max(memory // max(v.workspace.plan.memory_bytes + 1 for v in variants), 1)
    return [variants[start : start + size] for start in range(0, len(variants), size)]


def _in_fixed_groups(job: Job, variants: Variants) -> list[Variants]:
    """A bookmark serves one list of types, in whatever order they were asked for."""
    return _as_memory_allows(job, sorted(variants, key=lambda v: v.workspace.plan.recipe.name))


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
            _write_config(workspace)
        workspace.marks.watch("prepare", [workspace.output / name for name in names])
    save_calibration_windows(job.workspaces, job.corpus)


def _write_config(workspace: Workspace) -> None:
    write_json(path := workspace.output / "config.json", workspace.format.config(workspace.plan))
    workspace.marks.watch("config", [path])


def _fetch(job: Job, variants: Variants) -> None:
    for workspace in job.workspaces:
        transfers.fetch(workspace, job.emit, everything=bool(job.corpus))


def _sharing_sensitivities(job: Job, variants: Variants) -> list[Variants]:
    groups: list[list[Variant]] = []
    for variant in sorted(variants, key=lambda v: v.workspace.plan.recipe.name):
        shares = variant.workspace.plan.shares_sensitivities
        if group := next((group for group in groups if shares(group[0].workspace.plan)), None):
            group.append(variant)
        else:
            groups.append([variant])
    return list(groups)


def _sensitivity(job: Job, variants: Variants) -> Iterator[Event]:
    workspaces = [variant.workspace for variant in variants]
    return sensitivity.find_sensitivities(workspaces, job.device, job.deadline)


def _mix(job: Job, variants: Variants) -> None:
    for workspace in (variant.workspace for variant in variants):
        settle_mix(workspace)
        if not workspace.plan.standalone:
            _write_config(workspace)


def _calibrate(job: Job, variants: Variants) -> Iterator[Event]:
    return calibrate([variant.workspace for variant in variants], job.device, job.deadline)


def _calibrated_share(workspace: Workspace) -> float:
    solved = sum(name.startswith("block-") for name in workspace.marks.names())
    return solved / (block_count(workspace) + 1)


def _quantize(job: Job, variants: Variants) -> Iterator[Event]:
    """It also fetches and uploads each part, unless that is done."""
    workspace, destinations = variants[0].workspace, variants[0].destinations
    assert destinations
    writer = PartWriter(workspace, job.device)
    with transfers.Transfers(workspace, destinations, job.emit).running() as fetched:
        for part in fetched:
            yield from writer.write(part)


def _written(workspace: Workspace) -> bool:
    return all(workspace.is_done(part.file) for part in workspace.plan.parts)


def _verify(job: Job, variants: Variants) -> Iterator[Event]:
    yield Event("verify", "checking every tensor against the config")
    for variant in variants:
        verify(variant.workspace)


def _measure(job: Job, variants: Variants) -> Iterator[Event]:
    workspaces = [variant.workspace for variant in variants]
    return measure(workspaces, job.device, job.deadline, on_gpu=job.on_gpu)


def _gate(job: Job, variants: Variants) -> None:
    for variant in variants:
        if job.goal.max_kl:
            check_kl(variant.workspace, job.goal.max_kl, bounded=bool(job.goal.fit))


def _card(job: Job, variants: Variants) -> Iterator[Event]:
    workspaces, place = [variant.workspace for variant in variants], variants[0].destinations
    assert place
    yield Event("card", "writing the model card")
    place.prepare(workspaces)


def _commit(job: Job, variants: Variants) -> Iterator[Event]:
    workspaces, place = [variant.workspace for variant in variants], variants[0].destinations
    assert place
    yield Event("publish", "committing" if place.hub else "saving", 1, 1, final=True)
    check_files(workspaces)
    for workspace in workspaces:
        workspace.marks.unwatch()
    more = len({own.destinations for own in job.variants}) > 1 or (place.hub and place.folder)
    reports = place.publish(workspaces, job.emit if more else ignore)
    for variant, report in zip(variants, reports, strict=True):
        variant.report = report


def _marked(name: str) -> Callable[[Workspace], bool]:
    return lambda workspace: workspace.is_done(name)


STAGES = (
    Stage("prepare", _prepare),
    Stage("fetch", _fetch, Work.fetch_seconds, overlaps=True),
    Stage(
        "sensitivity",
        _sensitivity,
        Work.sensitivity_seconds,
        _marked(sensitivity.SENSITIVITY),
        together=_sharing_sensitivities,
        share=lambda workspace: sensitivity.saved_share(workspace, block_count(workspace)),
        before_slices=partial(decoding.before_walking, "sensitivity"),
    ),
    Stage("mix", _mix, done=lambda w: not w.plan.recipe.size or w.plan.mix is not None),
    Stage(
        "calibrate",
        _calibrate,
        Work.calibrate_seconds,
        _marked("calibrate"),
        together=_as_memory_allows,
        share=_calibrated_share,
        before_slices=partial(decoding.before_walking, "calibrate"),
    ),
    Stage("quantize", _quantize, Work.quantize_seconds, _written, True, _one_by_one),
    # Uploads the parts that an earlier run wrote.
    Stage("publish", _quantize, Work.upload_seconds, overlaps=True, together=_one_by_one),
    Stage("verify", _verify, done=_marked("verify")),
    Stage(
        "measure",
        _measure,
        Work.measure_seconds,
        _marked("measure"),
        together=_in_fixed_groups,
        share=saved_share,
        before_slices=decoding.before_measuring,
    ),
    Stage("gate", _gate),
    Stage("card", _card, together=_by_destination),
    Stage("commit", _commit, together=_by_destination),
)
