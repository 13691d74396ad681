"""How to run each type of a repo or folder. All are made anew, as the place may be renamed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bitkiln.formats.base import Format
from bitkiln.formats.registry import format_for
from bitkiln.records.file_names import MODELFILE
from bitkiln.records.plan import Plan, Shard
from bitkiln.records.results.report import Report
from bitkiln.records.serving import Serving
from bitkiln.runtimes import RUNTIMES


class TypesInPlace:
    def __init__(
        self, format: Format[Any], plan: Plan, stored: Report, places: Mapping[str, str] = {}
    ) -> None:
        """`stored` is the recommended type, with the rest. `places` has the files that gave way."""
        self._format, self._plan, self._stored, self._places = format, plan, stored, places

    def run_files(self, location: str) -> dict[str, str]:
        types = map(self._as_planned, (self._stored, *self._stored.others))
        models = [format.runnable(plan, location) for format, plan in types]
        return self._format.run_files(models)

    def with_snippets(self, location: str) -> Report:
        first, *others = (
            replace(own, snippet=self.snippet(own, location))
            for own in (self._stored, *self._stored.others)
        )
        return replace(first, others=tuple(others))

    def snippet(self, report: Report, location: str) -> str:
        format, plan = self._as_planned(report)
        return format.snippet(plan, location)

    def run_line(self, report: Report, location: str, runtime: str) -> str | None:
        format, plan = self._as_planned(report)
        return RUNTIMES[runtime].run_line(format.runnable(plan, location))

    def ready_to_run(self, report: Report, location: str, runtime: str | None) -> Report:
        """With the lines that a result shows. `runtime` is the one that the job named."""
        format, plan = self._as_planned(report)
        return replace(
            report,
            snippet=format.snippet(plan, location),
            run_line=runtime and self.run_line(report, location, runtime),
            run_lines=format.run_lines(plan, location),
        )

    def _as_planned(self, report: Report) -> tuple[Format[Any], Plan]:
        if not report.file:
            return self._format, self._plan
        first = report.file == self._stored.file
        name = MODELFILE if first else f"{MODELFILE}.{report.recipe.type.upper()}"
        projector = [report.projector] if report.projector else []
        plan = replace(
            self._plan,
            shards=tuple(Shard(file=file, keys=()) for file in (report.file, *projector)),
            serving=report.serving or Serving(),
            run_files=(self._places.get(name, name),),
        )
        return format_for(report.recipe, self._format.source), plan
