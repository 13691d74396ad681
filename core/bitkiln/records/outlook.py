"""A plan, and what its job would meet at its destinations."""

from dataclasses import dataclass

from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan
from bitkiln.records.results.report import Report


@dataclass(frozen=True, kw_only=True)
class Outlook:
    plan: Plan
    problem: BitkilnError | None = None
    """Why the destinations would refuse the job."""
    key: str | None = None
    """Equal for requests that put the same output in the same place for the same account."""
    stamp: str = ""
    """Changes when the destinations' contents do."""
    account: str | None = None
    published: tuple[str, ...] = ()
    """The places that an interrupted run of the job has filled already."""
    existing: Report | None = None
    """If the `problem` is only that this very output is there already."""
    warnings: tuple[str, ...] = ()
    """What the job may cost in quality or in privacy."""
