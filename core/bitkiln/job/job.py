"""A job: what was asked, as outputs, with what they share."""

from dataclasses import dataclass, replace

from bitkiln.inputs.imatrix import Imatrix
from bitkiln.inputs.text.corpus import Corpus
from bitkiln.job.output import Output
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan
from bitkiln.records.request import Request
from bitkiln.records.results.report import Report
from bitkiln.source.repos import Repos


@dataclass(frozen=True, kw_only=True)
class Job:
    request: Request
    """The request, with its types and methods chosen."""
    repos: Repos
    outputs: list[Output]
    """Sorted by label, so that the order of the types does not matter."""
    plans: list[Plan]
    """One for each part: the types in the order in which they were asked for, then companions."""
    corpus: Corpus | None
    problem: BitkilnError | None = None
    """Why a destination refuses the job. Only a preview continues after a refusal."""
    imatrix: Imatrix | None = None
    why: str = ""
    """Of the method, if the plan chose it: a clause."""
    warnings: tuple[str, ...] = ()
    """What the plan's choices cost in quality. They are said first."""

    @property
    def identity(self) -> str | None:
        """Names the work folder. A preview that knows no destination has none."""
        return self.outputs[0].identity

    @property
    def published(self) -> list[str]:
        return [place for output in self.outputs for place in output.published]

    def output_of(self, plan: Plan) -> Output:
        return next(output for output in self.outputs if output.holds(plan))

    def report(self) -> Report:
        """The first type's report, with the rest as `others`."""
        reports = {r.recipe.name: r for output in self.outputs for r in output.reports}
        first, *others = (reports[recipe.name] for recipe in self.request.recipes)
        return replace(first, others=tuple(others))
