"""Fitting a plan to the machine: its shards, its disk, its memory and its time."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from bitkiln.formats.base import Format
from bitkiln.planning.cost import estimate, measuring
from bitkiln.planning.cost.devices import Gpu, share_out
from bitkiln.planning.cost.estimate import Estimator, Work
from bitkiln.planning.cost.shards import split
from bitkiln.planning.cost.speed import speed_of
from bitkiln.records.advice import Message, Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import GB, limits
from bitkiln.records.plan import Plan, Shard
from bitkiln.records.recipe import SOLVING
from bitkiln.wording.units import human_bytes, human_seconds

# One is being fetched, one written and one uploaded.
_SHARDS_IN_FLIGHT = 3
# What the job's own records take for each tensor.
_RECORD_BYTES = 2000
_STREAMED_SHARDS = 32


@dataclass(frozen=True)
class Setting:
    """Where and how a job would run."""

    gpu: Gpu | None
    disk: int
    estimate: Estimator
    hosted: bool = False
    measure: bool | None = None
    needs_figure: bool = False
    """Whether to measure a little even where that is most of the job's time."""
    pushes: bool = False
    may_stream: bool = True
    """False when a local copy of the output is wanted."""
    beside: int = 0
    """Disk for all but the model's weights: side files, headers and an adapter."""


class TooLarge(BitkilnError):
    """The job is too large for this machine. `disk` and `memory` are what it needs."""

    def __init__(self, problem: str, advice: str, plan: Plan, disk: int, memory: int) -> None:
        super().__init__(f"{problem} ", advice)
        self.plan, self.disk, self.memory = plan, disk, memory


def fit(
    plan: Plan, format: Format[Any], size: estimate.Size, to_fetch: dict[str, int], setting: Setting
) -> Plan:
    """`to_fetch` is the bytes that each key still needs downloaded."""
    fetched, memory = sum(to_fetch.values()), memory_budget()
    pushed = plan.output_bytes if setting.pushes else 0
    calibrated = plan.recipe.solves
    beside = setting.beside + _RECORD_BYTES * len(plan.weights)
    mixed = bool(plan.recipe.size)
    whole = fetched + plan.output_bytes + beside + estimate.block_input_bytes(size) * mixed
    solved = whole + sum(weight.output_bytes for weight in plan.quantized)
    solving = {method: solved + estimate.checkpoint_bytes(size.by(method)) for method in SOLVING}
    if plan.methods and not plan.recipe.imatrix and whole <= setting.disk < solving["quick"]:
        needed = human_bytes(solving["quick"])
        note = f"Calibrating would need about {needed} of disk, more than there is."
        plan = replace(plan, notes=(*plan.notes, note))
    work = plan.measures_text, fetched, pushed, plan.measures_task
    plan = replace(
        plan,
        shards=split(format, plan.weights, to_fetch, pushed=setting.pushes),
        cpu=setting.estimate(Work(size, speed_of("cpu"), *work)),
        cuda=setting.estimate(Work(size, speed_of("cuda"), *work)),
        disk_bytes=solving[plan.recipe.method] if calibrated else whole,
        memory_bytes=max(
            (estimate.calibrating_memory if calibrated else estimate.rounding_memory)(size),
            estimate.sensitivity_memory(size) * mixed,
        ),
        methods=tuple(
            method
            for method in plan.methods
            if solving[method] <= setting.disk
            and estimate.calibrating_memory(size.by(method)) <= memory
        ),
    )
    plan = share_out(plan, size, setting.gpu)
    streams = not plan.recipe.runs_on_text and format.sharded
    # As small as shards get, since a bundle is never divided.
    least = beside + _largest(plan, split(format, plan.weights, to_fetch, 1), to_fetch)
    needs = (least if streams and not setting.measure else plan.disk_bytes, plan.memory_bytes)
    lighter = "quick" if not size.quick and "quick" in plan.methods else "nearest"
    instead = "Use a larger machine."
    if calibrated:
        instead = Message(Use("method", lighter), ", or use a larger machine.")
    if mixed:
        instead = Message("Leave ", Option("size"), " out, or use a larger machine.")
    if plan.memory_bytes > memory:
        raise TooLarge(_short_of("memory", plan.memory_bytes, memory), instead, plan, *needs)
    if plan.disk_bytes > setting.disk:
        problem = _short_of("disk", plan.disk_bytes, setting.disk)
        if plan.recipe.runs_on_text:
            raise TooLarge(problem, instead, plan, *needs)
        if streams and setting.may_stream and least > setting.disk:
            problem = _short_of("disk even file by file", least, setting.disk)
        if not (streams and setting.may_stream and least <= setting.disk):
            advice = "Free some, or use a larger machine."
            if streams and not setting.may_stream:
                advice = Message(
                    advice, " With ", Option("push"), " and no folder it needs far less."
                )
            raise TooLarge(problem, advice, plan, *needs)
        plan = _streamed(plan, format, to_fetch, setting.disk, beside)
    plan = _decide_measuring(plan, size, setting, memory)
    if _past_the_hours(plan, setting):
        problem = (
            f"This job would take about {human_seconds(plan.seconds())}, and the limit here is "
            f"{limits().max_job_hours:g} hours."
        )
        raise TooLarge(problem, instead, plan, *needs)
    return plan


def _past_the_hours(plan: Plan, setting: Setting) -> bool:
    return setting.hosted and plan.seconds() > 3600 * (limits().max_job_hours or float("inf"))


def _short_of(what: str, needed: int, there: int) -> str:
    return (
        f"This job needs about {human_bytes(needed)} of {what}, and there is {human_bytes(there)}."
    )


def _largest(plan: Plan, shards: Sequence[Shard], to_fetch: dict[str, int]) -> int:
    """The most disk that one shard takes, with its source."""
    costs = {weight.key: weight.output_bytes + to_fetch[weight.key] for weight in plan.weights}
    return max(sum(costs[key] for key in shard.keys) for shard in shards)


def _streamed(
    plan: Plan, format: Format[Any], to_fetch: dict[str, int], disk: int, beside: int
) -> Plan:
    """The plan for streaming. Its `disk_bytes` bounds all shards in progress together."""
    room = int(0.95 * (disk - beside))
    # Smaller than the disk demands, since the first fetch and the last upload overlap nothing.
    shards = split(
        format,
        plan.weights,
        to_fetch,
        min(room / _SHARDS_IN_FLIGHT, plan.disk_bytes / _STREAMED_SHARDS),
    )
    largest = _largest(plan, shards, to_fetch)
    # Fetching further ahead evens out shards that are slow to upload, such as an embedding.
    peak = max(min(room, 2 * _SHARDS_IN_FLIGHT * largest), largest)
    note = (
        f"Holding the source and the output would take {human_bytes(plan.disk_bytes)} of disk, and "
        f"there is {human_bytes(disk)}. So it can only be pushed, file by file, on the CPU. "
        "Calibrating and measuring would need more disk than there is."
    )
    return replace(
        plan, shards=shards, streamed=True, gpu=None, disk_bytes=peak, notes=(*plan.notes, note)
    )


def _decide_measuring(plan: Plan, size: estimate.Size, setting: Setting, memory: int) -> Plan:
    if setting.measure is False or plan.streamed:
        return plan
    stride = 1 if setting.measure else measuring.STRIDES[-1]
    least = replace(plan, measure=True, measure_stride=stride)
    slow = not (setting.needs_figure or measuring.fits_its_time(measuring.with_stride([least])))
    needed = estimate.measuring_memory(size) if plan.task else 0
    if needed > memory:
        note = f"Quality is not measured: that needs about {human_bytes(needed)} of memory."
    elif setting.measure is None and _past_the_hours(least, setting):
        note = "Quality is not measured, as the job would then pass the time limit here."
    elif setting.measure is None and slow:
        seconds = replace(plan, measure=True).stages()["measure"]
        note = Message(
            f"Quality is not measured, as that adds about {human_seconds(seconds)}. To have it, ",
            Use("measure", True),
            ".",
        )
    else:
        return replace(least, memory_bytes=max(plan.memory_bytes, needed))
    return replace(plan, notes=(*plan.notes, note))


def memory_budget() -> int:
    """The owner's limit, or else the least of the machine's, the container's and the Space's."""
    if limits().max_memory_gb:
        return int(limits().max_memory_gb * GB)
    bounds = [int(psutil.virtual_memory().total)]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (text := container.read_text().strip()).isdecimal():
        bounds.append(int(text))
    if found := re.fullmatch(r"(\d+)G\w*", os.environ.get("MEMORY", "")):
        bounds.append(int(found[1]) * GB)
    return min(bounds)
