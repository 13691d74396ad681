"""Judging how much of a merged adapter the written weights hold."""

from bitkiln.numerics.survival import SurvivalTally
from bitkiln.part import Part
from bitkiln.records.advice import Message, Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan
from bitkiln.records.types import DENSE

_WARN_BELOW = 0.75
_REFUSE_BELOW = 0.25
_DENSE_BASE = Message(
    "Give the dense original of the base as the source, with this adapter as ",
    Option("adapter"),
    ", or keep the adapter apart and load it with peft.",
)


def tally_survival(part: Part) -> SurvivalTally:
    whole = SurvivalTally()
    for shard in part.plan.shards:
        whole.merge(part.receipt(shard).survival)
    return whole


def _is_requantized(plan: Plan) -> bool:
    return plan.source_format != DENSE and bool(plan.quantized)


def check_survival(part: Part) -> None:
    """Warn or refuse if rounding lost the adapter, as it can when the base is quantized."""
    found = tally_survival(part).result()
    if found and found.is_below(_REFUSE_BELOW) and _is_requantized(part.plan):
        raise BitkilnError(
            f"Only {found.summary} The base is quantized, and its weights round back to their old "
            f"values, so it was not published. ",
            _DENSE_BASE,
        )


def survival_warnings(plan: Plan, tally: SurvivalTally) -> list[str]:
    if not (found := tally.result()):
        return ["The adapter changes no weight: its factors are zero."] * bool(tally.matrices)
    if _is_requantized(plan):
        doubtful = found.share - found.error < _WARN_BELOW
        return [Message(f"The fine-tune may be lost. {found.summary} ", _DENSE_BASE)] * doubtful
    warning = Message(
        f"The fine-tune is weakened. {found.summary} ",
        Use("dtype", "fp32"),
        ", or keep the adapter apart and load it with peft.",
    )
    return [warning] * found.is_below(_WARN_BELOW)
