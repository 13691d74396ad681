"""From a request to a job: its choices, its outputs and the plan of each part."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from bitkiln.evaluation.lm_eval import Tasks
from bitkiln.inputs.imatrix import read_imatrix
from bitkiln.inputs.text import windows
from bitkiln.inputs.text.corpus import calibration_corpus
from bitkiln.job.destinations import Destinations, stamp_of
from bitkiln.job.existing import existing_report
from bitkiln.job.job import Job
from bitkiln.job.method import cause_of, with_method
from bitkiln.job.output import Output, outputs_of
from bitkiln.job.stages import estimate
from bitkiln.job.visibility import card_notes, visibility_warnings
from bitkiln.job.work_folder import interrupted_plans, settings_of, usable_disk
from bitkiln.output.gate import check_measurable
from bitkiln.planning.choose.chooser import Chooser, far_warnings
from bitkiln.planning.choose.method import check_importance, rounds_plainly
from bitkiln.planning.cost.devices import Gpu
from bitkiln.planning.cost.measuring import STRIDES, sharing_original, with_stride
from bitkiln.planning.cost.resources import memory_budget
from bitkiln.planning.cost.together import check_room
from bitkiln.planning.plan import make_plan
from bitkiln.records.advice import Option
from bitkiln.records.choice import Choice
from bitkiln.records.errors import BitkilnError, Interrupted, concerning
from bitkiln.records.outlook import Outlook
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln.source.locate import open_repos
from bitkiln.source.open import open_source
from bitkiln.source.repos import Repos
from bitkiln.storage.publish.hub import default_repo_name
from bitkiln.storage.publish.metadata import CardCheck


@concerning("source")
def plan_job(request: Request, gpu: Gpu | None, *, preview: bool = False) -> Job:
    """A `preview` explains its choices, and goes on past a destination that is refused."""
    recipe = request.recipe
    repos = open_repos(request.source, request.access, recipe.revision, recipe.adapter)
    chooser = Chooser(request, repos := replace(repos, previews=preview))
    job = _chosen(chooser, partial(_planned, chooser, repos, gpu, preview), request)
    if request.tasks:
        job = _with_tasks(job)
    if request.goal.max_kl:
        check_measurable(job.plans)
    try:
        places = [place for output in job.outputs for place in output.check(job.plans)]
    except BitkilnError as error:
        if not preview:
            raise
        found = (output.destinations for output in job.outputs)
        places, job = [p for own in found if own for p in own.places], replace(job, problem=error)
    first = replace(job.plans[0], destinations=tuple(places))
    if preview:
        choice = chooser.choice(job.plans, estimate, job.why)
        first = replace(first, choice=choice, types=chooser.offered(first.types))
    return replace(job, plans=[first, *job.plans[1:]])


def _with_tasks(job: Job) -> Job:
    """Refuses those that cannot be run."""
    request, plan = job.request, job.plans[0]
    source = open_source(job.repos, plan.recipe, pickles=not request.access.hosted)
    Tasks(request.tasks, source, hosted=request.access.hosted)
    if plan.streamed or not plan.measures_text:
        raise BitkilnError(
            "The model cannot be run beside its output here. Leave ", Option("tasks"), " out."
        )
    return replace(job, warnings=(*job.warnings, "The time planned leaves out lm-eval's tasks."))


def outlook_of(job: Job) -> Outlook:
    request, plan = job.request, Plan.of_all(job.plans)
    found = [output.destinations for output in job.outputs if output.destinations]
    if job.warnings:
        choice = plan.choice or Choice(why="")
        why = " ".join([*job.warnings, choice.why]).strip()
        plan = replace(plan, choice=replace(choice, why=why))
    same = (
        job.identity,
        settings_of(job),
        [own.measure for own in job.plans],
        (request.private, request.goal.max_kl, request.goal.runtime, request.goal.serving),
        request.tasks,
    )
    exposed = tuple(dict.fromkeys(_visibility_warnings(job)))
    return Outlook(
        plan=replace(plan, notes=(*exposed, *_card_notes(job), *plan.notes)),
        existing=existing_report(job) if job.problem else None,
        warnings=(*exposed, *(job.warnings or far_warnings(job.plans))),
        problem=job.problem,
        key=hashlib.sha256(ascii(same).encode()).hexdigest() if found else None,
        stamp=stamp_of(place.state for place in found),
        account=next((place.hub.user for place in found if place.hub), None),
        published=tuple(job.published),
    )


def _chosen(chooser: Chooser, planned: Callable[[bool], Job], request: Request) -> Job:
    """A measured mix that fills the memory, or where that cannot be made, a stock type."""
    job, no_mix = None, []
    if chooser.may_mix:
        try:
            job = planned(True)
        except Interrupted:
            raise
        except BitkilnError as error:
            no_mix = [f"No measured mix fills the memory. {cause_of(error, 'One')}"]
        # Only a format that is given with the memory asks for a mix whatever the method.
        if job and rounds_plainly(job.plans[0]) and (job.warnings or not request.goal.format):
            job = None
    job = job or planned(False)
    few_bits = chooser.few_bits(job.plans[0], job.warnings)
    for plan in job.plans:
        check_importance(plan, job.warnings)
    return replace(job, warnings=(*chooser.cautions(job.plans), *job.warnings, *few_bits, *no_mix))


def _planned(chooser: Chooser, repos: Repos, gpu: Gpu | None, preview: bool, mix: bool) -> Job:
    job = _with_outputs(chooser.request(mix), repos, preview)

    def in_use(recipe: Recipe) -> bool:
        places = (output.destinations for output in job.outputs)
        return any(own.has_file_named_like(recipe) for own in places if own)

    if any(recipe.size and in_use(recipe) for recipe in job.request.recipes):
        job = _with_outputs(chooser.request(mix, in_use), repos, preview)
    if name := next((own.imatrix for own in job.request.recipes if own.imatrix), None):
        job = replace(job, imatrix=read_imatrix(name, job.request.access))
    with_plans = partial(_with_plans, gpu=gpu, disk=usable_disk(job))
    job = with_plans(job)
    return with_method(job, with_plans, preview=preview) if job.request.goal.open_method else job


def _with_outputs(request: Request, repos: Repos, preview: bool) -> Job:
    """A request with `out_under` gets a folder there, named like the repo that it would make."""
    if request.out_under:
        first, *others = outputs_of(request, repos)
        named = repos.model if request.recipe.adapter else repos.all[-1]
        name = default_repo_name(named.model_name, "quants" if others else first.label)
        request = replace(request, out=str(request.out_under / name), out_under=None)
    outputs, problem = outputs_of(request, repos), None
    if not preview or (request.out if request.push is None else request.access.token):
        try:
            _find_destinations(outputs, request, repos)
        except BitkilnError as error:
            if not preview:
                raise
            problem = error
    return Job(
        request=request, repos=repos, outputs=outputs, plans=[], corpus=None, problem=problem
    )


def _find_destinations(outputs: Sequence[Output], job: Request, repos: Repos) -> None:
    """Find every output's destinations. After a refusal, no output has any."""
    found: list[Destinations] = []
    for own in outputs:
        first = found[0] if found else None
        found.append(Destinations(own.request, own.label, own.fingerprint, repos, job, first))
    for output, destinations in zip(outputs, found, strict=True):
        output.destinations = destinations


def _with_plans(job: Job, gpu: Gpu | None, disk: int) -> Job:
    with concerning("calibration"):
        corpus = calibration_corpus(job.request.calibrating)

    def plan(output: Output, recipe: Recipe, measure: bool | None) -> Plan:
        request = replace(output.request, recipes=(recipe,), measure=measure)
        # Types that share a card are compared on it by their KL.
        compared = len(output.request.recipes) > 1 or output.joins_measured
        return make_plan(request, job.repos, gpu, disk, estimate, corpus, job.imatrix, compared)

    plans = []
    for recipe in job.request.recipes:
        output = next(o for o in job.outputs if recipe.name in (r.name for r in o.request.recipes))
        plans.append(plan(output, recipe, job.request.measure))
    plans += [
        replace(plan(output, recipe, False), companion_in=output.label)
        for output in job.outputs
        for recipe in output.companions
    ]
    job = replace(job, plans=sharing_original(plans, memory_budget()), corpus=corpus)
    job = replace(job, plans=with_stride(job.plans, _strides(job)))
    if len(plans) > 1:
        check_room(job.plans, job.request, job.repos, disk)
    return job


def _strides(job: Job) -> Sequence[int]:
    """Figures that will stand beside earlier ones are measured on the same windows."""
    if job.request.measure:
        return STRIDES[:1]
    if earlier := [own.measure_stride for own in interrupted_plans(job) if own.measure]:
        return earlier[:1]
    places = (output.destinations for output in job.outputs if output.destinations)
    if joined := next((own.joins for own in places if own.joins), None):
        share = (joined.windows or windows.MEASURE_WINDOWS) / windows.MEASURE_WINDOWS
        return [min(STRIDES, key=lambda stride: abs(stride * share - 1))]
    return STRIDES


def _visibility_warnings(job: Job) -> Iterator[str]:
    """What a plan can say of that, even without a token."""
    request = job.request
    for output in job.outputs if request.push is not None else ():
        hub = output.destinations.hub if output.destinations else None
        private, name = (hub.private, hub.repo_id) if hub else (request.private, "The new repo")
        yield from visibility_warnings(request, job.repos, private, name)


def _card_notes(job: Job) -> tuple[str, ...]:
    with suppress(BitkilnError):
        if job.request.push is not None:
            return card_notes(CardCheck(job.request.access.token), job.repos)
    return ()
