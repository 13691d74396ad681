"""What a job does when its GPU drops out: go on with the CPU, or pause."""

from collections.abc import Sequence
from dataclasses import replace

from bitkiln.job.progress import Progress
from bitkiln.part import Deadline, Part
from bitkiln.planning.cost.measuring import STRIDES, with_stride
from bitkiln.records.errors import Interrupted
from bitkiln.records.events import Event
from bitkiln.records.limits import limits
from bitkiln.records.request import Request
from bitkiln.wording.units import human_seconds


def fall_back(
    parts: Sequence[Part],
    request: Request,
    progress: Progress,
    limit: Deadline,
    refusal: str,
    shares: dict[str, float],
) -> None:
    """`shares` says how much of each stage is done, and `limit` is the end of the job's time."""
    plans = [replace(part.plan, device="cpu", gpu=None) for part in parts]
    if request.measure is None and not shares["measure"]:
        plans = with_stride(plans, STRIDES[STRIDES.index(plans[0].measure_stride) :])

    def seconds_on_cpu(measure: bool) -> float:
        for part, plan in zip(parts, plans, strict=True):
            part.plan = replace(plan, measure=plan.measure and measure)
        progress.switch([part.plan for part in parts], shares)
        return progress.seconds_left

    left = seconds_on_cpu(measure=True)
    optional = request.measure is None and shares["measure"] < 1 and any(p.measure for p in plans)
    if dropped := optional and not limit.allows(left):
        left = seconds_on_cpu(measure=False)
    if not limit.allows(left):
        raise Interrupted(
            f"The job is paused. {refusal} On the CPU the rest would take about "
            f"{human_seconds(left)}, too long for the limit here of {limits().max_job_hours:g} "
            f"hours. Its work is kept for {limits().keep_work_hours:g} hours: start the same job "
            "again when a GPU can be had, and it goes on from this point."
        )
    for part in parts:
        part.save()
    message = (
        f"{refusal} The job goes on from the same point on the CPU, with the same method: about "
        f"{human_seconds(left)} more."
    )
    progress(
        Event(
            stage="plan", message=message + " Quality will not be measured." * dropped, notice=True
        )
    )
