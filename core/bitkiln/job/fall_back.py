"""What a job does when its GPU drops out: go on with the CPU, or pause."""

from collections.abc import Sequence
from dataclasses import replace

from bitkiln.job.progress import Progress
from bitkiln.part import Deadline, Part
from bitkiln.planning.cost.resources import AUTO_MEASURE_SECONDS
from bitkiln.records.errors import OUT_OF_GPU_MEMORY, Interrupted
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

    def seconds_on_cpu(measure: bool) -> float:
        for part in parts:
            plan = part.plan
            part.plan = replace(plan, device="cpu", gpu=None, measure=plan.measure and measure)
        progress.switch([part.plan for part in parts], shares)
        return progress.seconds_left

    left = seconds_on_cpu(measure=True)
    measuring = max(w.plan.stages().get("measure", 0) for w in parts) * (1 - shares["measure"])
    slow = measuring > AUTO_MEASURE_SECONDS and refusal != OUT_OF_GPU_MEMORY
    if dropped := bool(request.measure is None and measuring and (slow or not limit.allows(left))):
        left = seconds_on_cpu(measure=False)
    if not limit.allows(left):
        raise Interrupted(
            f"The job is paused. {refusal} On the CPU the rest would take about "
            f"{human_seconds(left)}, too long for the limit here of {limits().max_job_hours:g} "
            f"hours. Its work is kept for {limits().keep_work_hours:g} hours: start the same job "
            "again when a GPU can be had, and it goes on from this point."
        )
    message = (
        f"{refusal} The job goes on from the same point on the CPU, with the same method: about "
        f"{human_seconds(left)} more."
    )
    progress(
        Event(
            stage="plan", message=message + " Quality will not be measured." * dropped, notice=True
        )
    )
