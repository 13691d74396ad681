"""Deciding what becomes of each source tensor."""

from collections.abc import Sequence
from typing import Any

from bitkiln.formats.base import AS_ASKED, Format, changed, kept
from bitkiln.formats.reading.source import Model
from bitkiln.planning.assign.patterns import NamePatterns
from bitkiln.planning.assign.roles import describe
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError, concerning
from bitkiln.records.limits import limits
from bitkiln.records.plan import Weight


def decide(format: Format[Any]) -> tuple[Weight, ...]:
    source, recipe = format.source, format.recipe
    weights = [
        changed(weight, action="quantize", reason="")
        if weight.action == "keep" and weight.role in format.roles
        else weight
        for weight in describe(source, recipe)
    ]
    layers = list(source.skeleton.linears) if isinstance(source, Model) else []
    weights = format.assign(_apply_keep(weights, recipe.keep, layers, _tied_layers(source)))
    if format.rounds:
        _require_something_quantized(weights)
    sizes: dict[object, int] = {}

    def sized(weight: Weight) -> Weight:
        # Experts of one shape and type take the same room.
        alike = (weight.shape, weight.dtype, weight.codec, weight.group)
        kind = alike if weight.role == "expert" else weight.key
        if kind not in sizes:
            sizes[kind] = sum(info.nbytes for info in format.layout(weight).values())
        return changed(weight, output_bytes=sizes[kind])

    return tuple(sized(w) if w.action in ("keep", "quantize") else w for w in weights)


def _tied_layers(source: object) -> dict[str, str]:
    """By key, the other layer that computes with a tensor: the head, for a tied embedding."""
    if not isinstance(source, Model):
        return {}
    pairs = [pair for tie in source.skeleton.ties.items() for pair in (tie, tie[::-1])]
    keys = source.names.keys
    return {keys[own][0]: other.rpartition(".")[0] for own, other in pairs if own in keys}


def _apply_keep(
    weights: list[Weight], patterns: Sequence[str], layers: list[str], tied: dict[str, str]
) -> list[Weight]:
    """`layers` are the model's linear layers, of which a tied one has no tensor of its own."""
    with concerning("keep"):
        limits().check(
            "max_keep_patterns", len(patterns), f"There are {len(patterns):,} patterns to keep"
        )
    if not patterns:
        return weights
    names = NamePatterns(
        [*layers, *tied.values(), *(name for w in weights for name in (w.module, w.key))]
    )
    for pattern in patterns:
        if not names.add(pattern):
            example = next((w.module for w in weights if w.action == "quantize"), "lm_head")
            raise BitkilnError(
                Option("keep", pattern[:200]),
                f" matches no layer. Give a path such as {example}, whole "
                f"parts of one such as {example.rpartition('.')[2]}, or a glob.",
            )
    return [
        kept(w, f"{AS_ASKED}: {first}")
        if w.action == "quantize"
        and (first := names.first_match(w.module, w.key, tied.get(w.key, w.module)))
        else w
        for w in weights
    ]


def _require_something_quantized(weights: Sequence[Weight]) -> None:
    if not any(weight.action == "quantize" for weight in weights):
        linear = sorted((weight for weight in weights if weight.linear), key=lambda w: -w.numel)
        reasons = list(dict.fromkeys(weight.reason for weight in linear))[:3]
        why = "; ".join(reasons) or "none is linear"
        raise BitkilnError(
            f"No layer of this model would be quantized ({why}). "
            "Keep fewer layers, try another type, or ",
            Use("type", "none"),
            " to change only the dtype.",
        )
