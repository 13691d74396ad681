"""Choosing the method from the time that it takes."""

from collections.abc import Sequence

from bitkiln.records.limits import DAILY_GPU_SECONDS, limits
from bitkiln.records.plan import Plan, stages_of
from bitkiln.wording.units import human_seconds

_PLENTY_OF_BITS = 8
# Of a free ZeroGPU account's day, with room for the estimate to be wrong.
_QUOTA_SECONDS = DAILY_GPU_SECONDS["on a free account"] / 2


def choose_method(plans: Sequence[Plan], hosted: bool) -> tuple[str, str]:
    """The method for `auto`, and a clause that says why. `plans` round to nearest."""
    if not any(own.can_calibrate for own in plans):
        return "nearest", ""
    if all((own.bits_per_weight or 0) >= _PLENTY_OF_BITS for own in plans):
        return "nearest", "with so many bits it needs no calibration"
    # Without the transfers, which differ between a plan and its job as files get cached.
    seconds, bounds, plan = stages_of(plans, method="calibrated")["calibrate"], limits(), plans[0]
    allowed = 60 * bounds.auto_method_minutes
    if hosted and bounds.max_job_hours:
        allowed = min(allowed, 3600 * bounds.max_job_hours / 2)
    if plan.gpu and plan.gpu.lent and plan.device_of("calibrate") == "cuda":
        allowed = min(allowed, _QUOTA_SECONDS)
    if seconds > allowed:
        return "nearest", f"it is not calibrated, as that would add about {human_seconds(seconds)}"
    return "calibrated", "it is calibrated, as there is time for that"
