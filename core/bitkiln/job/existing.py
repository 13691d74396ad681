"""The result of a job whose output is at its destination already."""

from dataclasses import replace

from bitkiln.formats.registry import format_for
from bitkiln.job.job import Job
from bitkiln.output.run_lines import TypesInPlace
from bitkiln.records.command import shareable_recipe
from bitkiln.records.results.report import Report
from bitkiln.source.open import open_source


def existing_report(job: Job) -> Report | None:
    """None unless running the job would make just what is there."""
    request, (output, *more), plan = job.request, job.outputs, job.plans[0]
    unverifiable = (
        plan.recipe.calibration or plan.recipe.imatrix or request.goal.max_kl or request.tasks
    )
    if more or unverifiable or not (places := output.destinations):
        return None
    if plan.adapter and not (plan.adapter.on_hub or output.fingerprint):
        return None
    if not (held := places.holding([shareable_recipe(own, None) for own in job.plans])):
        return None
    contents, reports = held
    if request.measure and not all(report.quality for report in reports):
        return None
    source = open_source(job.repos, plan.recipe, pickles=not request.access.hosted)
    types = TypesInPlace(format_for(plan.recipe, source), plan, contents.stored.reports[0])
    hub = places.hub
    first, *others = (
        replace(
            types.ready_to_run(report, contents.place, request.goal.runtime),
            url=hub.url if hub else None,
            private=hub.private if hub else None,
            path=None if hub else contents.place,
        )
        for report in reports
    )
    return replace(first, others=tuple(others))
