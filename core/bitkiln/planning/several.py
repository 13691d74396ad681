"""Planning a job that has several types, and sorting them into repos or folders."""

from dataclasses import dataclass, replace

from bitkiln.formats.registry import format_for
from bitkiln.planning.devices import Card
from bitkiln.planning.estimate import Estimator
from bitkiln.planning.plan import make_plan
from bitkiln.records import types
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import limits
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln.records.wording import human_bytes, human_seconds
from bitkiln.source.fingerprint import Fingerprint
from bitkiln.source.open import Repos, open_source
from bitkiln.storage.mirror.mirror import bytes_to_fetch
from bitkiln.text.corpus import Corpus

_FEWER = "Make fewer types at a time."


@dataclass(frozen=True)
class Output:
    """One repo or folder of a job, with the part of the request that goes there."""

    request: Request
    label: str
    """Ends its default name."""
    fingerprint: Fingerprint | None = None
    """Of the source, if each type is one file beside which others of that source can lie."""


def outputs_of(request: Request, repos: Repos) -> list[Output]:
    """With more than one, each gets a subfolder of `out`, and a suffix to `push`."""
    groups: dict[tuple[str, bool], list[Recipe]] = {}
    source = None
    for recipe in request.recipes:
        if shared := types.TYPES[recipe.type].family == types.GGUF:
            source = source or open_source(repos, recipe, pickles=not request.access.hosted)
            shared = format_for(recipe, source).standalone
        groups.setdefault(("GGUF" if shared else recipe.name, shared), []).append(recipe)
    outputs = []
    for (label, shared), recipes in groups.items():
        own = replace(request, recipe=recipes[0], others=tuple(recipes[1:]))
        if len(groups) > 1:
            out = str(request.output_path / label) if request.output_path else None
            push = request.push and f"{request.push.rstrip('/')}-{label}"
            own = replace(own, out=out, push=push)
        known = Fingerprint(repos, source, own.output_path) if source and shared else None
        outputs.append(Output(own, label, known))
    return outputs


def make_plans(
    request: Request,
    outputs: list[Output],
    repos: Repos,
    card: Card | None,
    disk: int,
    estimate: Estimator,
    corpus: Corpus | None = None,
) -> Plan:
    """The first type's plan, with the rest as its `others`."""
    plans = {}
    for output in outputs:
        asked = output.request
        # The card sets the files of a shared folder side by side by their KL.
        measure = True if asked.others and asked.measure is None else asked.measure
        for recipe in asked.recipes:
            own = replace(asked, recipe=recipe, others=(), measure=measure)
            plans[recipe.name] = make_plan(own, repos, card, disk, estimate, corpus)
    whole = Plan.of_all([plans[recipe.name] for recipe in request.recipes])
    if whole.others:
        _check_room(whole, request, repos, disk)
    return whole


def _check_room(whole: Plan, request: Request, repos: Repos, disk: int) -> None:
    source = open_source(repos, request.recipe, pickles=not request.access.hosted)
    spans = [span for key in source.tensors.infos for span in source.tensors.spans(key)]
    fetched = bytes_to_fetch(repos.model, spans)
    own = (p.output_bytes if p.streamed else p.disk_bytes - fetched for p in whole.variants)
    needed = fetched + sum(own)
    if needed > disk or any(plan.streamed for plan in whole.variants):
        raise BitkilnError(
            f"These types together need about {human_bytes(needed)} of disk, and there is "
            f"{human_bytes(disk)}. {_FEWER}"
        )
    hours = limits().max_job_hours
    if request.access.hosted and hours and whole.seconds() > 3600 * hours:
        raise BitkilnError(
            f"These types together would take about {human_seconds(whole.seconds())}, and the "
            f"limit here is {hours:g} hours. {_FEWER}"
        )
