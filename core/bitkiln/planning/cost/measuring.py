"""How many windows a job measures on when that is left to the plan."""

from collections.abc import Sequence
from dataclasses import replace

from bitkiln.records.plan import Plan, stages_of

AUTO_MEASURE_SECONDS = 60
STRIDES = (1, 2, 4)
"""The last leaves two windows, the fewest that give a standard error."""


def fits_its_time(plans: Sequence[Plan]) -> bool:
    """Whether measuring takes at most a third of the job without transfers, or in full a minute."""
    stages = stages_of(plans) | {"fetch": 0, "publish": 0}
    free = AUTO_MEASURE_SECONDS * (plans[0].measure_stride == 1)
    return stages.get("measure", 0) <= max(free, sum(stages.values()) / 3)


def with_stride(plans: Sequence[Plan], strides: Sequence[int] = STRIDES) -> list[Plan]:
    """All on the same windows: by the first of `strides` that fits its time, or else the last."""
    for stride in strides:
        thinned = [replace(plan, measure_stride=stride) for plan in plans]
        if fits_its_time(thinned):
            break
    return thinned


def sharing_original(plans: Sequence[Plan], memory: int) -> list[Plan]:
    """As many types as the memory holds are measured against one pass of the original."""
    names = sorted(plan.name for plan in plans if plan.measure)
    together = max(memory // max(plan.memory_bytes + 1 for plan in plans), 1)
    later = set(names) - set(names[::together])
    return [replace(plan, shares_original=plan.name in later) for plan in plans]
