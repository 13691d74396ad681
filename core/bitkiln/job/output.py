"""An output: the parts that land in one place, with one card."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from bitkiln.formats.registry import format_for
from bitkiln.job.destinations import Destinations
from bitkiln.output.delivery import Delivery, planned_files, prepare_delivery
from bitkiln.output.report import report_of
from bitkiln.part import Part
from bitkiln.records.destination import Destination
from bitkiln.records.events import Emit
from bitkiln.records.files import left_out, missing_weights
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln.records.results.report import Report
from bitkiln.source.fingerprint import Fingerprint
from bitkiln.source.open import open_source
from bitkiln.source.repos import Repos


@dataclass(kw_only=True, eq=False)
class Output:
    request: Request
    """The job's request, narrowed to this output's types, folder and repo."""
    label: str
    """The suffix of the output's default name."""
    companions: tuple[Recipe, ...]
    """Parts that its types need beside them. They are in the manifest, and not on the card."""
    fingerprint: Fingerprint | None
    """The source's fingerprint, if later jobs may add types to this output."""
    destinations: Destinations | None = None
    reports: list[Report] = field(default_factory=list)
    """One report for each type, once the card is written."""
    _deliveries: list[Delivery] = field(default_factory=list)

    @property
    def identity(self) -> str | None:
        return self.destinations.identity if self.destinations else None

    @property
    def published(self) -> list[str]:
        return self.destinations.published if self.destinations else []

    @property
    def joins_measured(self) -> bool:
        return bool(self.destinations and self.destinations.joins)

    def holds(self, plan: Plan) -> bool:
        if plan.companion_in:
            return plan.companion_in == self.label
        return any(recipe.name == plan.recipe.name for recipe in self.request.recipes)

    def check(self, plans: Sequence[Plan]) -> list[Destination]:
        """What the job will change in each place. Refuses to replace a user's file."""
        names = planned_files(list(filter(self.holds, plans)), joins_measured=self.joins_measured)
        return self.destinations.check(names) if self.destinations else []

    def prepare(self, parts: Sequence[Part]) -> None:
        """Write each place's card and report, for what it holds by now."""
        places = self.destinations
        assert places
        fingerprint = self.fingerprint.value if self.fingerprint else None
        self.reports = [report_of(own, fingerprint) for own in _types(parts)]
        with places.looked_at_again() as found:
            location = places.hub.repo_id if places.hub else f"./{Path(found[0].place).name}"
            self._deliveries = [
                prepare_delivery(
                    parts, self.reports, partial(places.changes, own), location, places.cards
                )
                for own in found
            ]
        files = (path for own in self._deliveries for path in own.files.values())
        first = parts[0]
        first.marks.watch("card", (path for path in files if path.is_relative_to(first.folder)))

    def publish(self, parts: Sequence[Part], emit: Emit) -> None:
        """Publish, with an event for each destination that is done."""
        assert self.destinations
        where = self.destinations.publish(self._deliveries, parts[0].plan.source.name, emit)
        pairs = zip(_types(parts), self.reports, strict=True)
        self.reports = [self._result(own, replace(report, **where)) for own, report in pairs]

    def _result(self, part: Part, report: Report) -> Report:
        """The report, with the fields and notes that are not published."""
        assert self.destinations
        plan, first, runtime = part.plan, self._deliveries[0], self.request.goal.runtime
        place, notes = first.changes.contents.place, (n for d in self._deliveries for n in d.notes)
        warnings = (*missing_weights(plan.files), *self.destinations.visibility_warnings())
        return replace(
            first.types.ready_to_run(report, place, runtime),
            files=first.stored.files,
            manifest=first.stored.digests,
            destinations=tuple(own.changes.destination for own in self._deliveries),
            notes=tuple(dict.fromkeys([*report.notes, *notes, *left_out(plan.files)])),
            warnings=tuple(dict.fromkeys([*report.warnings, *warnings])),
        )


def outputs_of(request: Request, repos: Repos) -> list[Output]:
    """A request's outputs. Several each get a subfolder of `out` and a suffix to `push`."""
    source = open_source(repos, request.recipe, pickles=not request.access.hosted)
    formats = {recipe: format_for(recipe, source) for recipe in request.recipes}
    groups: dict[str, list[Recipe]] = {}
    for recipe, format in formats.items():
        groups.setdefault("GGUF" if format.shares_output else recipe.name, []).append(recipe)
    outputs = []
    for label, recipes in sorted(groups.items()):
        own = replace(request, recipes=tuple(recipes))
        if len(groups) > 1:
            out = str(request.output_path / label) if request.output_path else None
            own = replace(own, out=out, push=request.push and f"{request.push.rstrip('/')}-{label}")
        shared = formats[recipes[0]].shares_output
        companions = (other for recipe in recipes for other in formats[recipe].companions())
        outputs.append(
            Output(
                request=own,
                label=label,
                companions=tuple(dict.fromkeys(companions)),
                fingerprint=Fingerprint(repos, source, own.output_path) if shared else None,
            )
        )
    return outputs


def _types(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if not part.plan.companion_in]
