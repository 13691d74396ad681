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
from bitkiln.job.job import Job
from bitkiln.job.mixing import settle_mix
from bitkiln.job.runner import (
    Parts,
    Run,
    Stage,
    block_count,
    check_files,
    run_slice,
    run_whole,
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


def run_stages(run: Run) -> Generator[Event, None, None]:
    return run_whole(run, STAGES)


def advance(folder: Path, device: str, seconds: float) -> Generator[Event, None, None]:
    """One GPU slice: what fits in `seconds`, and at least one block."""
    deadline = Deadline(seconds)
    return run_slice(Run(Workspace.reopen(folder), torch.device(device), deadline), STAGES)


def estimate(work: Work) -> Estimate:
    return Estimate(**{stage.name: stage.estimate(work) for stage in STAGES if stage.estimate})


def _one_by_one(run: Run, workspaces: Parts) -> list[Parts]:
    return [[workspace] for workspace in workspaces]


def _as_memory_allows(run: Run, workspaces: Parts) -> list[Parts]:
    """Types that walk the model together share the original's pass."""
    memory, gpu = memory_budget(), workspaces[0].plan.gpu
    if run.on_gpu and gpu:
        # Each slice must form the same groups, and the CPU be able to take them over.
        memory = min(memory, gpu.memory) if gpu.lent else torch.cuda.mem_get_info()[0]
    size = max(memory // max(w.plan.memory_bytes + 1 for w in workspaces), 1)
    return [workspaces[start : start + size] for start in range(0, len(workspaces), size)]


def _in_fixed_groups(run: Run, workspaces: Parts) -> list[Parts]:
    """A bookmark serves one list of types, in whatever order they were asked for."""
    return _as_memory_allows(run, sorted(workspaces, key=lambda own: own.plan.name))


def _by_output(run: Run, workspaces: Parts) -> list[Parts]:
    outputs = dict.fromkeys(map(run.output_of, workspaces))
    return [[own for own in workspaces if output.holds(own.plan)] for output in outputs]


def _job(run: Run) -> Job:
    assert run.job
    return run.job


def _prepare(run: Run, workspaces: Parts) -> None:
    for workspace in run.workspaces:
        only = workspace.plan.side_files if workspace.plan.standalone else None
        names = write_side_files(workspace.repos, workspace.source, workspace.output, only)
        if workspace.plan.standalone:
            workspace.model.beside.fetch()
        else:
            _write_config(workspace)
        workspace.marks.watch("prepare", [workspace.output / name for name in names])
    save_calibration_windows(run.workspaces, _job(run).corpus)


def _write_config(workspace: Workspace) -> None:
    write_json(path := workspace.output / "config.json", workspace.format.config(workspace.plan))
    workspace.marks.watch("config", [path])


def _fetch(run: Run, workspaces: Parts) -> None:
    for workspace in run.workspaces:
        transfers.fetch(workspace, run.emit, everything=bool(_job(run).corpus))


def _sharing_sensitivities(run: Run, workspaces: Parts) -> list[Parts]:
    groups: list[list[Workspace]] = []
    for workspace in sorted(workspaces, key=lambda own: own.plan.name):
        shares = workspace.plan.shares_sensitivities
        if group := next((group for group in groups if shares(group[0].plan)), None):
            group.append(workspace)
        else:
            groups.append([workspace])
    return list(groups)


def _sensitivity(run: Run, workspaces: Parts) -> Iterator[Event]:
    return sensitivity.find_sensitivities(workspaces, run.device, run.deadline)


def _mix(run: Run, workspaces: Parts) -> None:
    for workspace in workspaces:
        settle_mix(workspace)
        if not workspace.plan.standalone:
            _write_config(workspace)


def _calibrate(run: Run, workspaces: Parts) -> Iterator[Event]:
    return calibrate(workspaces, run.device, run.deadline)


def _calibrated_share(workspace: Workspace) -> float:
    solved = sum(name.startswith("block-") for name in workspace.marks.names())
    return solved / (block_count(workspace) + 1)


def _quantize(run: Run, workspaces: Parts) -> Iterator[Event]:
    """It also fetches and uploads each part, unless that is done."""
    workspace, destinations = workspaces[0], run.output_of(workspaces[0]).destinations
    assert destinations
    writer = PartWriter(workspace, run.device)
    with transfers.Transfers(workspace, destinations, run.emit).running() as fetched:
        for part in fetched:
            yield from writer.write(part)


def _written(workspace: Workspace) -> bool:
    return all(workspace.is_done(part.file) for part in workspace.plan.parts)


def _verify(run: Run, workspaces: Parts) -> Iterator[Event]:
    yield Event("verify", "checking every tensor against the config")
    for workspace in workspaces:
        verify(workspace)


def _measure(run: Run, workspaces: Parts) -> Iterator[Event]:
    return measure(workspaces, run.device, run.deadline, on_gpu=run.on_gpu)


def _gate(run: Run, workspaces: Parts) -> None:
    goal = _job(run).request.goal
    for workspace in workspaces:
        if goal.max_kl and not workspace.plan.companion_in:
            check_kl(workspace, goal.max_kl, bounded=bool(goal.fit))


def _card(run: Run, workspaces: Parts) -> Iterator[Event]:
    yield Event("card", "writing the model card")
    run.output_of(workspaces[0]).prepare(workspaces)


def _commit(run: Run, workspaces: Parts) -> Iterator[Event]:
    request = _job(run).request
    pushes = request.push is not None
    yield Event("publish", "committing" if pushes else "saving", 1, 1, final=True)
    check_files(workspaces)
    for workspace in workspaces:
        workspace.marks.unwatch()
    several = len(_job(run).outputs) > 1 or (pushes and request.out)
    run.output_of(workspaces[0]).publish(workspaces, run.emit if several else ignore)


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
    Stage("card", _card, together=_by_output),
    Stage("commit", _commit, together=_by_output),
)
