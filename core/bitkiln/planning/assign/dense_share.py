"""The note for an output that is mostly what stays dense."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from bitkiln.records.advice import Message, Option
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.wording.units import human_bytes

_WORTH_NAMING = 0.95


def dense_note(plan: Plan, decide: Callable[[Recipe], Sequence[Weight]]) -> list[str]:
    """`decide` plans the same source by another recipe."""
    recipe, whole = plan.recipe, plan.output_bytes
    kept = [weight for weight in plan.weights if weight.action == "keep"]
    dense = sum(weight.output_bytes for weight in kept)
    if not plan.quantized or 3 * dense <= whole:
        return []
    choices = []
    if plan.dtype == "fp32":
        choices.append((("With ", Option("dtype", "bf16")), replace(recipe, dtype="bf16")))
    if recipe.keep:
        choices.append((("Without ", Option("keep")), replace(recipe, keep=())))
    advice: list[str | Option] = []
    for words, other in choices:
        with suppress(BitkilnError):
            size = sum(weight.output_bytes for weight in decide(other))
            if size < _WORTH_NAMING * whole:
                advice += [" ", *words, f" the output would take {human_bytes(size)}."]
    if not advice and dense < MB:
        return []
    largest = plan.kept[0]
    fact = (
        f"{human_bytes(dense)} of the output's {human_bytes(whole)} stay dense "
        f"({largest.reason}: {human_bytes(largest.bytes)})."
    )
    return [Message(fact, *advice or [f" No option of {recipe.type} shrinks them."])]
