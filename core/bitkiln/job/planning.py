"""From a request to a job: its choices, its outputs and the plan of each part."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from bitkiln.inputs.text.corpus import calibration_corpus
from bitkiln.job.destinations import Destinations, stamp_of
from bitkiln.job.job import Job
from bitkiln.job.output import Output, outputs_of
from bitkiln.job.stages import estimate
from bitkiln.job.visibility import card_notes, visibility_warnings
from bitkiln.job.work_folder import interrupted_method, settings_of, usable_disk
from bitkiln.output.gate import check_measurable
from bitkiln.planning.choose.chooser import Chooser
from bitkiln.planning.choose.method import choose_method
from bitkiln.planning.cost.devices import Gpu
from bitkiln.planning.cost.together import check_room
from bitkiln.planning.plan import make_plan
from bitkiln.records.errors import BitkilnError, concerning
from bitkiln.records.plan import Outlook, Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln.source.locate import open_repos
from bitkiln.source.repos import Repos
from bitkiln.storage.publish.hub import default_repo_name
from bitkiln.storage.publish.metadata import CardCheck


@concerning("source")
def plan_job(request: Request, gpu: Gpu | None, *, preview: bool = False) -> Job:
    """A `preview` explains its choices, and goes on past a destination that is refused."""
    recipe = request.recipe
    repos = open_repos(request.source, request.access, recipe.revision, recipe.adapter)
    chooser = Chooser(request, repos)
    job = _with_outputs(chooser.request(), repos, preview)

    def in_use(mix: Recipe) -> bool:
        places = (output.destinations for output in job.outputs)
        return any(own.has_file_named_like(mix) for own in places if own)

    if any(recipe.size and in_use(recipe) for recipe in job.request.recipes):
        job = _with_outputs(chooser.request(in_use), repos, preview)
    disk = usable_disk(job)
    job, why = _with_plans(job, gpu, disk), ""
    if request.goal.open_method and not job.plans[0].needs_recordings:
        method, why = choose_method(job.plans, request.access.hosted)
        # The estimate varies a little from run to run, and a change would lose the saved work.
        earlier = interrupted_method(job)
        if earlier == "calibrated" != method and any(own.can_calibrate for own in job.plans):
            method, why = earlier, "it is calibrated, as its interrupted run was"
        if method != "nearest":
            job = _with_plans(_with_method(job, method), gpu, disk)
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
        choice = chooser.choice(job.plans, estimate, why)
        first = replace(first, choice=choice, types=chooser.offered(first.types))
    return replace(job, plans=[first, *job.plans[1:]])


def outlook_of(job: Job) -> Outlook:
    request, plan = job.request, Plan.of_all(job.plans)
    found = [output.destinations for output in job.outputs if output.destinations]
    same = (
        job.identity,
        settings_of(job),
        [own.measure for own in job.plans],
        (request.private, request.goal.max_kl, request.goal.runtime),
    )
    return Outlook(
        plan=replace(plan, notes=(*dict.fromkeys(_push_notes(job)), *plan.notes)),
        problem=job.problem,
        key=hashlib.sha256(ascii(same).encode()).hexdigest() if found else None,
        stamp=stamp_of(place.state for place in found),
        account=next((place.hub.user for place in found if place.hub), None),
        published=tuple(job.published),
    )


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
    """Of every output, or after a refusal of none."""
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
        return make_plan(request, job.repos, gpu, disk, estimate, corpus)

    plans = []
    for recipe in job.request.recipes:
        output = next(o for o in job.outputs if recipe.name in (r.name for r in o.request.recipes))
        # A card sets the types of one place side by side, by their KL.
        compared = len(output.request.recipes) > 1 or output.joins_measured
        asked = job.request.measure
        plans.append(plan(output, recipe, True if compared and asked is None else asked))
    plans += [
        replace(plan(output, recipe, False), companion_in=output.label)
        for output in job.outputs
        for recipe in output.companions
    ]
    if len(plans) > 1:
        check_room(plans, job.request, job.repos, disk)
    return replace(job, plans=plans, corpus=corpus)


def _with_method(job: Job, method: str) -> Job:
    recipes = (
        replace(recipe, method=method) if plan.can_calibrate else recipe
        for recipe, plan in zip(job.request.recipes, job.plans, strict=False)
    )
    return replace(job, request=replace(job.request, recipes=tuple(recipes)))


def _push_notes(job: Job) -> list[str]:
    """What a plan can say about publishing, even without a token."""
    request, notes = job.request, list[str]()
    if request.push is None:
        return notes
    for output in job.outputs:
        hub = output.destinations.hub if output.destinations else None
        private, name = (hub.private, hub.repo_id) if hub else (request.private, "The new repo")
        notes += visibility_warnings(request, job.repos, private, name)
    with suppress(BitkilnError):
        notes += card_notes(CardCheck(request.access.token), job.repos)
    return notes
