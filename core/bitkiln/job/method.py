"""Giving a job the closest method that its time, its machine and its model allow."""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress

from bitkiln.formats.reading.source import Model
from bitkiln.job.job import Job
from bitkiln.job.work_folder import interrupted_plans
from bitkiln.planning.choose.method import check_time, needs_calibration
from bitkiln.planning.task import calibration_note
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.limits import limits
from bitkiln.records.tasks import TASKS
from bitkiln.records.types import GGUF, TYPES
from bitkiln.source.open import open_source

_PLAIN = "The method is nearest, which typically doubles the loss of a calibrated quant"


def with_method(job: Job, planned: Callable[[Job], Job], *, preview: bool) -> Job:
    """`job` has been planned with the least method that its options allow."""
    own_text = job.request.calibrating.recipe.solves
    wanted = [own.recipe.solves or needs_calibration(own) for own in job.plans]
    if not any(wanted):
        plenty = any(own.methods for own in job.plans)
        return replace(job, why="the method is nearest, which is enough for so many bits" * plenty)
    used = {own.recipe.method for own in interrupted_plans(job)}
    earlier = [method for method in ("calibrated", "quick") if method in used]
    if not (earlier or own_text or limits().auto_method_minutes):
        return replace(job, why="the method is nearest, as the settings here allow no time")
    if used and not (earlier or own_text):
        advice = "To start again, choose a method."
        return replace(job, warnings=(f"{_PLAIN}, as in this job's interrupted run. {advice}",))
    cause = ""
    # The estimate varies a little from run to run, and a change would lose the saved work.
    for method in dict.fromkeys([*earlier, "calibrated", "quick"]):
        timed = method not in earlier and not (own_text and method == "quick")
        try:
            found = _by(method, job, wanted, planned, timed)
            if not preview:
                _check_inputs(found)
        except Interrupted:
            raise
        except BitkilnError as error:
            cause = cause_of(error, f"The {method} method")
            continue
        why = ", as in its interrupted run" if method in earlier else ", as there is time for that"
        return replace(found, why=f"the method is {method}" + (f". {cause[:-1]}" if cause else why))
    if own_text:
        return job
    is_gguf = TYPES[job.plans[wanted.index(True)].recipe.type].format == GGUF
    instead = " An importance matrix from llama.cpp needs no run of the model." * is_gguf
    return replace(job, warnings=(f"{_PLAIN}. {cause}{instead}",))


def cause_of(error: BitkilnError, subject: str) -> str:
    """A refusal's first sentence, said of `subject`."""
    return error.message.partition(". ")[0].rstrip(".").replace("This job", subject) + "."


def _by(
    method: str, job: Job, wanted: list[bool], planned: Callable[[Job], Job], timed: bool
) -> Job:
    hosted, drafts = job.request.access.hosted, list(compress(job.plans, wanted))
    if timed and method == "calibrated":
        # A first look, on the fastest device, saves planning what is far too slow.
        check_time(drafts, method, hosted, "cuda" if drafts[0].gpu else "cpu")
    recipes = (
        replace(recipe, method=method) if takes else recipe
        for recipe, takes in zip(job.request.recipes, wanted, strict=False)
    )
    job = planned(replace(job, request=replace(job.request, recipes=tuple(recipes))))
    if timed:
        check_time(list(compress(job.plans, wanted)), method, hosted)
    return job


def _check_inputs(job: Job) -> None:
    """A tokenizer or a processor that fails must not fail a job that could do without it."""
    plan = next(own for own in job.plans if own.recipe.solves)
    source = open_source(job.repos, plan.recipe, pickles=not job.request.access.hosted)
    assert isinstance(source, Model) and job.corpus
    if not plan.recipe.calibration:
        calibration_note(source, TASKS.get(plan.task), job.corpus, count=1)
