"""Holding back an output that measured too far from its source."""

import math
from collections.abc import Sequence
from dataclasses import replace

from bitkiln.evaluation.measure import Measured
from bitkiln.part import Part
from bitkiln.planning.choose.candidates import Candidates
from bitkiln.records.advice import Message, Option, Use
from bitkiln.records.errors import BitkilnError, PastLimit
from bitkiln.records.plan import Plan
from bitkiln.records.tasks import TASKS
from bitkiln.records.types import GGUF, TYPES
from bitkiln.runtimes import home_of
from bitkiln.wording.units import human_bytes

# Each further bit halves the rounding error and so quarters the KL. Real types gain a little less.
_KL_PER_BIT = 3.3
# Of plain rounding's KL, at the cautious end of what has been measured.
_SHARES = {"nearest": 1, "quick": 0.65, "calibrated": 0.5}


def check_measurable(plans: Sequence[Plan]) -> None:
    """Refuse a gate that could not be applied, before any work."""
    for own in (plan for plan in plans if not plan.companion_in):
        has_kl = own.task in TASKS and TASKS[own.task].gives not in ("vectors", "scores")
        if not (own.measure and has_kl):
            why = "this machine is too small to measure it"
            raise BitkilnError(
                Option("max_kl"),
                f" needs the KL, and {why if has_kl else 'this model has none'}. Leave it out.",
            )


def check_kl(part: Part, max_kl: float, *, bounded: bool) -> None:
    """`bounded` says that the output must fit a device, which a larger type may not."""
    measured = part.load_mark("measure", Measured) or Measured(None)
    kl, name = measured.quality.kl if measured.quality else None, part.plan.recipe.type
    if kl is None:
        raise PastLimit(
            f"The KL of {name} could not be measured, so it was not published. Leave ",
            Option("max_kl"),
            " out to publish it anyway: finished work is kept.",
        )
    if not kl <= max_kl:
        raise PastLimit(
            f"{name} measured a KL of {kl:.3g} against {part.plan.baseline}, past the limit "
            f"of {max_kl:g}, so it was not published. ",
            _likely_to_pass(part, kl, max_kl, bounded),
            " Or raise ",
            Option("max_kl"),
            " to publish this one: finished work is kept.",
            about="max_kl",
        )


def _likely_to_pass(part: Part, kl: float, max_kl: float, bounded: bool) -> str:
    plan, source = part.plan, part.source
    calibrated = plan.recipe.method != "nearest"
    for method in () if plan.recipe.imatrix else plan.methods:
        if kl * _SHARES[method] / _SHARES[plan.recipe.method] <= max_kl:
            return Message(
                Use("method", method), f", with which {plan.recipe.type} would probably pass."
            )
    if (size := plan.recipe.size) and not bounded:
        larger = size + math.log(kl / max_kl, _KL_PER_BIT) * plan.parameters / 8
        if math.isfinite(larger):
            text = human_bytes(1.02 * larger).replace(" ", "")
            return Message(Use("size", text), ", which would probably pass.")
    format, plain = TYPES[plan.recipe.type].format, replace(plan.recipe, imatrix=None)
    candidates = Candidates(source, replace(plain, method="nearest", quant_storage="uint8"))
    ladder = home_of(format, diffusion=source.diffusion).ladder
    for draft in filter(None, map(candidates.draft, reversed(ladder))):
        more = (replace(plan, weights=draft.weights).bits_per_weight or 0) - (
            plan.bits_per_weight or 0
        )
        expected = kl / _KL_PER_BIT**more if math.isfinite(kl) else math.inf
        keeps_method = not calibrated or TYPES[draft.name].calibrates
        share = 1 if keeps_method else _SHARES[plan.recipe.method] ** 2
        if more > 0 and expected / share <= max_kl:
            return Message(
                Use("type", draft.name),
                *(() if keeps_method else (" and ", Use("method", "nearest"))),
                f" ({human_bytes(draft.output_bytes)}), which would probably pass",
                *((", and a ", Option("fit"), " that has room for it") if bounded else ()),
                ".",
            )
    dense = "gguf_bf16" if format == GGUF else "none"
    return Message(
        "No quantized type is likely to pass; ", Option("type", dense), " does not round at all."
    )
