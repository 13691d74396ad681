"""The one list of a job's stages."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path

import torch

from bitkiln.calibration import sensitivity
from bitkiln.calibration.run import calibrate
from bitkiln.evaluation.accuracy import run_tasks
from bitkiln.evaluation.bookmark import saved_share
from bitkiln.evaluation.measure import measure
from bitkiln.inputs.saved import save_calibration_windows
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
from bitkiln.output.weights import ShardWriter
from bitkiln.part import Deadline, Part
from bitkiln.planning.cost.devices import free_gpu_memory
from bitkiln.planning.cost.estimate import Work
from bitkiln.planning.cost.resources import memory_budget
from bitkiln.records.events import Event, ignore
from bitkiln.records.plan import Estimate
from bitkiln.source.side_files import write_side_files
from bitkiln.storage.text_files import write_json


def run_stages(run: Run) -> Generator[Event, None, None]:
    return run_whole(run, STAGES)


def advance(folder: Path, device: str, seconds: float) -> Generator[Event, None, None]:
    """One GPU slice: what fits in `seconds`, and at least one block."""
    deadline = Deadline(seconds)
    return run_slice(Run(Part.reopen(folder), torch.device(device), deadline), STAGES)


def estimate(work: Work) -> Estimate:
    return Estimate(
        **{stage.name: stage.estimate(work) for stage in STAGES if stage.estimate},
        quick=work.quick_seconds(),
        quick_pass=work.quick_pass_seconds(),
        text_pass=work.text_pass_seconds(),
    )


def _one_by_one(run: Run, parts: Parts) -> list[Parts]:
    return [[part] for part in parts]


def _as_memory_allows(run: Run, parts: Parts) -> list[Parts]:
    """Types that walk the model together share the original's pass."""
    memory, gpu = memory_budget(), parts[0].plan.gpu
    if run.on_gpu and gpu:
        # Each slice must form the same groups, and the CPU be able to take them over.
        memory = min(memory, gpu.memory) if gpu.lent else free_gpu_memory()
    size = max(memory // max(w.plan.memory_bytes + 1 for w in parts), 1)
    return [parts[start : start + size] for start in range(0, len(parts), size)]


def _calibrating_together(run: Run, parts: Parts) -> list[Parts]:
    """By the quick method a further type takes hardly any memory."""
    return [parts] if parts[0].plan.recipe.method == "quick" else _as_memory_allows(run, parts)


def _in_fixed_groups(run: Run, parts: Parts) -> list[Parts]:
    """Group parts in a fixed order, since a bookmark is valid for one list of types."""
    return _as_memory_allows(run, sorted(parts, key=lambda own: own.plan.name))


def _by_output(run: Run, parts: Parts) -> list[Parts]:
    outputs = dict.fromkeys(map(run.output_of, parts))
    return [[own for own in parts if output.holds(own.plan)] for output in outputs]


def _job(run: Run) -> Job:
    assert run.job
    return run.job


def _prepare(run: Run, parts: Parts) -> None:
    for part in run.parts:
        names = write_side_files(part.repos, part.source, part.output, part.plan.side_files)
        for name, text in part.format.side_files(names)[1].items():
            (part.output / name).write_bytes(text.encode())
        if part.plan.standalone:
            part.model.beside.fetch()
        _write_config(part)
        part.marks.watch("prepare", [part.output / name for name in part.plan.side_files])
        if part.plan.recipe.imatrix and (imatrix := _job(run).imatrix):
            imatrix.save(part)
    save_calibration_windows(run.parts, _job(run).corpus)


def _write_config(part: Part) -> None:
    configs = {part.output / name: own for name, own in part.format.configs(part.plan).items()}
    for path, config in configs.items():
        path.parent.mkdir(exist_ok=True)
        write_json(path, config)
    part.marks.watch("config", configs)


def _fetch(run: Run, parts: Parts) -> None:
    for part in run.parts:
        transfers.fetch(
            part, run.emit, everything=bool(_job(run).corpus or _job(run).request.tasks)
        )


def _sharing_sensitivities(run: Run, parts: Parts) -> list[Parts]:
    groups: list[list[Part]] = []
    for part in sorted(parts, key=lambda own: own.plan.name):
        shares = part.plan.shares_sensitivities
        if group := next((group for group in groups if shares(group[0].plan)), None):
            group.append(part)
        else:
            groups.append([part])
    return list(groups)


def _sensitivity(run: Run, parts: Parts) -> Iterator[Event]:
    return sensitivity.find_sensitivities(parts, run.device, run.deadline)


def _mix(run: Run, parts: Parts) -> None:
    for part in parts:
        settle_mix(part)
        _write_config(part)


def _calibrate(run: Run, parts: Parts) -> Iterator[Event]:
    return calibrate(parts, run.device, run.deadline)


def _calibrated_share(part: Part) -> float:
    solved = sum(name.startswith("block-") for name in part.marks.names())
    return solved / (block_count(part) + 1)


def _quantize(run: Run, parts: Parts) -> Iterator[Event]:
    """Write each shard, fetching and uploading it where that is still to do."""
    part, destinations = parts[0], run.output_of(parts[0]).destinations
    assert destinations
    writer = ShardWriter(part, run.device)
    with transfers.Transfers(part, destinations, run.emit).running() as fetched:
        for shard in fetched:
            yield from writer.write(shard)


def _written(part: Part) -> bool:
    return all(part.is_done(shard.file) for shard in part.plan.shards)


def _verify(run: Run, parts: Parts) -> Iterator[Event]:
    yield Event(stage="verify", message="checking every tensor against the config")
    for part in parts:
        verify(part)


def _measure(run: Run, parts: Parts) -> Iterator[Event]:
    return measure(parts, run.device, run.deadline, on_gpu=run.on_gpu)


def _gate(run: Run, parts: Parts) -> None:
    goal = _job(run).request.goal
    for part in parts:
        if goal.max_kl and not part.plan.companion_in:
            check_kl(part, goal.max_kl, bounded=bool(goal.fit))


def _tasks(run: Run, parts: Parts) -> None:
    own_gpu = parts[0].plan.gpu and not parts[0].plan.gpu.lent
    device = run.gpu_device if own_gpu else run.device
    run_tasks(
        [own for own in parts if not own.plan.companion_in],
        _job(run).request.tasks,
        device,
        run.emit,
    )


def _card(run: Run, parts: Parts) -> Iterator[Event]:
    yield Event(stage="card", message="writing the model card")
    run.output_of(parts[0]).prepare(parts)


def _commit(run: Run, parts: Parts) -> Iterator[Event]:
    request = _job(run).request
    pushes = request.push is not None
    yield Event(
        stage="publish", message="committing" if pushes else "saving", done=1, total=1, final=True
    )
    check_files(parts)
    for part in parts:
        part.marks.unwatch()
    several = len(_job(run).outputs) > 1 or (pushes and request.out)
    run.output_of(parts[0]).publish(parts, run.emit if several else ignore)


def _marked(name: str) -> Callable[[Part], bool]:
    return lambda part: part.is_done(name)


STAGES = (
    Stage("prepare", _prepare),
    Stage("fetch", _fetch, Work.fetch_seconds, overlaps=True),
    Stage(
        "sensitivity",
        _sensitivity,
        Work.sensitivity_seconds,
        _marked(sensitivity.SENSITIVITY),
        together=_sharing_sensitivities,
        share=lambda part: sensitivity.saved_share(part, block_count(part)),
        before_slices=partial(decoding.before_walking, "sensitivity"),
    ),
    Stage("mix", _mix, done=lambda w: not w.plan.recipe.size or w.plan.mix is not None),
    Stage(
        "calibrate",
        _calibrate,
        Work.calibrate_seconds,
        _marked("calibrate"),
        together=_calibrating_together,
        share=_calibrated_share,
        before_slices=partial(decoding.before_walking, "calibrate"),
    ),
    Stage("quantize", _quantize, Work.quantize_seconds, _written, True, _one_by_one),
    # Uploads the shards that an earlier run wrote.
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
    Stage("tasks", _tasks),
    Stage("card", _card, together=_by_output),
    Stage("commit", _commit, together=_by_output),
)
