"""Refusing a plan, or adding notes to it, by its rehearsals."""

from dataclasses import replace
from typing import Any

from bitkiln.formats.base import Format
from bitkiln.formats.reading.source import Model
from bitkiln.formats.vllm.served import Served
from bitkiln.model.skeleton import Skeleton
from bitkiln.planning.rehearsal import verdicts
from bitkiln.planning.task import no_mix
from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import Recipe

_ALTERNATIVES = ("w4a16", "fp8", "nf4")


def rehearsed(plan: Plan, format: Format[Any]) -> Plan:
    if not isinstance(format.source, Model):
        return plan
    skeleton = format.source.skeleton
    if isinstance(format, Served) and not format.transformers_obstacle:
        plan = replace(plan, notes=(*plan.notes, *_check_output(skeleton, plan.recipe)))
    if not plan.recipe.runs_on_text and not (plan.measure and plan.task):
        return plan
    walk = verdicts.of_walk(skeleton)
    if not (problem := walk.problem):
        return replace(plan, notes=(*plan.notes, *verdicts.walk_notes(skeleton, walk)))
    finding = f"a tiny {skeleton.model_type} model fails when run one block at a time: {problem}"
    if plan.recipe.size:
        raise no_mix(finding)
    if plan.recipe.solves:
        raise BitkilnError(
            f"This model cannot be calibrated, because {finding}. ", Use("method", "nearest"), "."
        )
    note = f"Only the weights' error is measured, because {finding}."
    return replace(plan, methods=(), measures_text=False, task="", notes=(*plan.notes, note))


def _check_output(skeleton: Skeleton, recipe: Recipe) -> list[str]:
    verdict = verdicts.of_output(skeleton, recipe)
    if verdict.problem:
        others = (name for name in _ALTERNATIVES if name != recipe.type)
        works = (
            n for n in others if verdicts.of_output(skeleton, Recipe(type=n)) == verdicts.Verdict()
        )
        raise BitkilnError(
            f"transformers fails on a tiny {skeleton.architecture} in {recipe.type}, so it would "
            f"fail on this one: {verdict.problem}. ",
            Use("type", next(works, "none")),
            ".",
        )
    untested = (
        f"Loading {skeleton.architecture} in {recipe.type} is untested: no tiny model of it could "
        "be rehearsed."
    )
    return [] if verdict.tested else [untested]
