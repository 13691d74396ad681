"""Planning a job as a whole: its choices, its destinations and its plan."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bitkiln.job.destinations import Destinations, push_notes, stamp_of
from bitkiln.job.stages import estimate
from bitkiln.job.workspace_setup import interrupted_method, settings_of, usable_disk
from bitkiln.output.gate import check_measurable
from bitkiln.planning.choose import Chooser, choose_method
from bitkiln.planning.devices import Card
from bitkiln.planning.several import Output, make_plans, outputs_of
from bitkiln.records.errors import BitkilnError, concerning
from bitkiln.records.plan import Outlook, Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln.source.locate import open_repos
from bitkiln.source.open import Repos
from bitkiln.storage.publish.hub import default_repo_name
from bitkiln.text.corpus import Corpus, calibration_corpus


@dataclass(frozen=True)
class Planned:
    request: Request
    """With its type and method chosen."""
    repos: Repos
    destinations: list[Destinations]
    corpus: Corpus | None
    plan: Plan
    problem: BitkilnError | None = None


@concerning("source")
def plan_job(request: Request, card: Card | None, *, preview: bool = False) -> Planned:
    """A `preview` explains its choices, and goes on past a destination that is refused."""
    recipe = request.recipe
    repos = open_repos(request.source, request.access, recipe.revision, recipe.adapter)
    chooser = Chooser(request, repos)
    request = _placed(chooser.request(), repos)
    destinations, problem = _destinations(request, repos, preview)

    def in_use(mix: Recipe) -> bool:
        return any(found.has_file_named_like(mix) for found in destinations)

    if any(recipe.size and in_use(recipe) for recipe in request.recipes):
        request = _placed(chooser.request(in_use), repos)
        destinations, problem = _destinations(request, repos, preview)
    disk = usable_disk(request, destinations[0] if destinations else None)

    def plan_of(request: Request) -> tuple[Plan, Corpus | None]:
        outputs = [_measured_like_siblings(o, destinations) for o in outputs_of(request, repos)]
        with concerning("calibration"):
            corpus = calibration_corpus(request.calibrating)
        return make_plans(request, outputs, repos, card, disk, estimate, corpus), corpus

    (plan, corpus), why = plan_of(request), ""
    if request.goal.open_method and not plan.needs_recordings:
        method, why = choose_method(plan, request.access.hosted)
        # The estimate varies a little from run to run, and a change would lose the saved work.
        earlier = interrupted_method(request, destinations[0]) if destinations else None
        if earlier == "calibrated" != method and any(own.can_calibrate for own in plan.variants):
            method, why = earlier, "it is calibrated, as its interrupted run was"
        if method != "nearest":
            request = _with_method(request, plan, method)
            plan, corpus = plan_of(request)
    if request.goal.max_kl:
        check_measurable(plan)
    try:
        places = [own for found in destinations for own in found.check(plan)]
    except BitkilnError as error:
        if not preview:
            raise
        places, problem = [own for found in destinations for own in found.places], error
    plan = replace(plan, destinations=tuple(places))
    if preview:
        choice = chooser.choice(plan, estimate, why)
        plan = replace(plan, choice=choice, types=chooser.offered(plan.types))
    return Planned(request, repos, destinations, corpus, plan, problem)


def outlook_of(planned: Planned) -> Outlook:
    request, repos, plan, found = planned.request, planned.repos, planned.plan, planned.destinations
    notes = (note for output in outputs_of(request, repos) for note in push_notes(output, repos))
    same = (
        found and found[0].identity,
        settings_of(plan, repos, planned.corpus),
        [own.measure for own in plan.variants],
        (request.private, request.goal.max_kl, request.goal.runtime),
    )
    return Outlook(
        replace(plan, notes=(*dict.fromkeys(notes), *plan.notes)),
        planned.problem,
        hashlib.sha256(ascii(same).encode()).hexdigest() if found else None,
        stamp_of(place.state for place in found),
        next((place.hub.user for place in found if place.hub), None),
        tuple(name for place in found for name in place.published),
    )


def _placed(request: Request, repos: Repos) -> Request:
    """A request with `out_under` gets a folder there, named like the repo that it would make."""
    if not request.out_under:
        return request
    first, *others = outputs_of(request, repos)
    named = repos.model if request.recipe.adapter else repos.all[-1]
    name = default_repo_name(named.model_name, "quants" if others else first.label)
    return replace(request, out=str(request.out_under / name), out_under=None)


def _destinations(
    request: Request, repos: Repos, preview: bool
) -> tuple[list[Destinations], BitkilnError | None]:
    if preview and not (request.out if request.push is None else request.access.token):
        return [], None
    try:
        return Destinations.of_each(outputs_of(request, repos), repos, request), None
    except BitkilnError as error:
        if not preview:
            raise
        return [], error


def _with_method(request: Request, plan: Plan, method: str) -> Request:
    able = {own.recipe.name for own in plan.variants if own.can_calibrate}
    first, *others = (
        replace(recipe, method=method) if recipe.name in able else recipe
        for recipe in request.recipes
    )
    return replace(request, recipe=first, others=tuple(others))


def _measured_like_siblings(output: Output, destinations: Sequence[Destinations]) -> Output:
    """A type that joins a table of measured ones is measured, unless the user says not."""
    found = next((d for d in destinations if output.request.recipe.name in d.types), None)
    if output.request.measure is None and found and found.joins_measured:
        return replace(output, request=replace(output.request, measure=True))
    return output
