"""The files of other types, made from the same source, that a target holds and keeps."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from bitkiln.records.advice import Message, Use
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.results.report import Report


@dataclass(frozen=True)
class Contents:
    """What a repo or folder holds."""

    place: str
    report: bytes
    files: Collection[str]


@dataclass
class Siblings:
    """For a job that writes `types` of the source with this fingerprint, one file each."""

    fingerprint: str
    types: Sequence[str]
    listed: tuple[Report, ...] = ()
    """Those that the new card lists."""

    def admit(self, contents: Contents) -> bool:
        """Whether the job only adds to the target. Says why not, where it nearly does."""
        if not (stored := _reports(contents)):
            return False
        if stored[0].fingerprint != self.fingerprint:
            commit = stored[0].source.commit
            pin = Message(
                " To add a type to it, give the same source, and ", Use("revision", commit), "."
            )
            raise BitkilnError(
                f"{contents.place} already exists, and was made from another source or adapter, or "
                f"another version of it.",
                pin if commit else "",
                " Choose another place, or ",
                Use("overwrite", True),
                " to replace all of its weights.",
                about="overwrite",
            )
        if there := [r.recipe.type for r in stored if r.recipe.type in self.types]:
            raise BitkilnError(
                f"{contents.place} already has {', '.join(there)}. Leave that out, or ",
                Use("overwrite", True),
                " to replace it. Its other types stay.",
            )
        return True

    def look_in(self, targets: Sequence[Contents]) -> None:
        """Take note of the types to list. A repo and a folder get the same card."""
        self.listed = self._found_in(targets[0])
        if any(_types(self._found_in(target)) != _types(self.listed) for target in targets):
            raise BitkilnError(
                f"{targets[0].place} and {targets[1].place} hold different types, so one card "
                "cannot list both. Add to one of them at a time."
            )

    def _found_in(self, contents: Contents) -> tuple[Report, ...]:
        return tuple(r for r in self._same_source(contents) if r.recipe.type not in self.types)

    def kept(self, contents: Contents) -> set[str]:
        """The files that publishing must not delete."""
        if _types(self._found_in(contents)) != _types(self.listed):
            raise Interrupted(
                f"The types in {contents.place} have changed, so the new card would not fit. "
                "Run it again: finished work is kept."
            )
        if not (same := self._same_source(contents)):
            return set()
        replaced = {report.file for report in same if report.recipe.type in self.types}
        return {n for n in contents.files if n not in replaced and not n.startswith("bitkiln-")}

    def _same_source(self, contents: Contents) -> list[Report]:
        return [report for report in _reports(contents) if report.fingerprint == self.fingerprint]


def _types(reports: Sequence[Report]) -> set[tuple[str, int]]:
    return {(report.recipe.type, report.output_bytes) for report in reports}


def _reports(contents: Contents) -> list[Report]:
    """One for each type whose file is still there. Anyone may have edited the stored report."""
    from pydantic import TypeAdapter

    try:
        first = TypeAdapter(Report).validate_python(json.loads(contents.report))
    except (ValueError, RecursionError, BitkilnError):
        return []
    reports = (replace(r, files=(r.file or "",), others=()) for r in (first, *first.others))
    return [report for report in reports if report.file in contents.files]
