"""The rules by which `auto` chooses a method."""

import math
from collections.abc import Sequence

from bitkiln.records.advice import Message, Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import DAILY_GPU_SECONDS, limits
from bitkiln.records.plan import Plan, bits_of, stages_of
from bitkiln.records.types import TYPES
from bitkiln.wording.units import human_seconds

_PLENTY_OF_BITS = 8
# Half of a free account's daily ZeroGPU quota, with room for a wrong estimate.
_QUOTA_SECONDS = DAILY_GPU_SECONDS["on a free account"] / 2
_ESTIMATE_ERROR = 1.5


def needs_calibration(plan: Plan) -> bool:
    """By the bits of the quantized layers alone. No method calibrates a diffusion model."""
    few_bits = 0 < (bits_of(plan.quantized) or 0) < _PLENTY_OF_BITS
    return few_bits and TYPES[plan.recipe.type].calibrates and not plan.pipeline


def rounds_plainly(plan: Plan) -> bool:
    return plan.recipe.method == "nearest" and needs_calibration(plan)


def check_importance(plan: Plan, causes: Sequence[str]) -> None:
    """`causes` say why `auto` could not calibrate."""
    recipe = plan.recipe
    if recipe.method == "nearest" and TYPES[recipe.type].needs_importance and not recipe.size:
        raise BitkilnError(
            f"{recipe.type} is unusable if it is rounded plainly. ",
            " ".join(causes) or Message(Use("method", "quick"), "."),
            " For a model that cannot be run, give ",
            Option("imatrix"),
            ".",
            about="method",
        )


def check_time(plans: Sequence[Plan], method: str, hosted: bool, device: str | None = None) -> None:
    """Refuse a method that takes longer than `auto` may."""
    bounds, plan = limits(), plans[0]
    # Without the transfers, which differ between a plan and its job as files get cached.
    stages = stages_of(plans, device, method) | {"fetch": 0, "publish": 0, "measure": 0}
    limit = 3600 * bounds.max_job_hours * hosted or math.inf
    seconds, allowed = stages["calibrate"], min(60 * bounds.auto_method_minutes, limit / 2)
    if method == "quick":
        seconds, allowed = sum(stages.values()), limit / _ESTIMATE_ERROR
    elif plan.gpu and plan.gpu.lent and plan.device_of("calibrate") == "cuda":
        allowed = min(allowed, _QUOTA_SECONDS)
    if seconds > allowed:
        near = f", too near the limit here of {bounds.max_job_hours:g} hours" * (method == "quick")
        raise BitkilnError(f"This job would take about {human_seconds(seconds)}{near}.")
