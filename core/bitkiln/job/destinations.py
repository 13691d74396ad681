"""Where one of a job's outputs goes: a folder, a Hub repo, or both."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bitkiln.job.visibility import card_notes, visibility_warnings
from bitkiln.output.delivery import Delivery
from bitkiln.records.access import Access
from bitkiln.records.advice import Option
from bitkiln.records.destination import Destination
from bitkiln.records.errors import BitkilnError, Interrupted, PastLimit
from bitkiln.records.events import Emit, Event
from bitkiln.records.file_names import unsplit_name
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln.records.results.quality import Quality
from bitkiln.records.results.report import Report
from bitkiln.source.fingerprint import Fingerprint
from bitkiln.source.repos import Repos
from bitkiln.storage.disk import files_under, new_file
from bitkiln.storage.file_kinds import holds_weights
from bitkiln.storage.hub.calls import Refused
from bitkiln.storage.publish.changes import Changes, Incoming
from bitkiln.storage.publish.contents import Contents
from bitkiln.storage.publish.folder import FolderTarget
from bitkiln.storage.publish.hub import HubTarget, Uploaded, default_repo_name
from bitkiln.storage.publish.metadata import CardCheck
from bitkiln.storage.work_folder import place_of

# Starts the name of a file with the digests of the reports that the job began to publish. A rerun
# knows its own output by them.
PUBLISHING = "publishing-"
# Starts the name of a file that holds the id of a repo which this job created.
_CREATED = "created-"

State = tuple[str | None, bool | None, str | None]
"""A repo's commit and whether it is private, and a folder."""


class Destinations:
    """The constructor checks that they can be written to, and writes nothing."""

    def __init__(
        self,
        request: Request,
        label: str,
        fingerprint: Fingerprint | None,
        repos: Repos,
        job: Request,
        first: "Destinations | None",
    ) -> None:
        """`job` is the whole request. Its `first` destinations name the work folder."""
        if request.out is None and request.push is None:
            raise BitkilnError(
                "Say where the output goes, with ", Option("out"), " or ", Option("push"), "."
            )
        self._request, self._repos, self._job, self._first = request, repos, job, first
        self._label, self._fingerprint = label, fingerprint
        self._types = [recipe.name for recipe in request.recipes]
        self.cards = None if request.push is None else CardCheck(request.access.token)
        self.hub: HubTarget | None = None
        if request.push is not None:
            self.hub = HubTarget(
                request.push or default_repo_name(repos.all[-1].model_name, label),
                request.access,
                private=request.private,
                sources=repos.all,
                created_earlier=lambda on_hub: self._created_mark(on_hub).exists(),
            )
        self.folder = FolderTarget(request.out, repos.all) if request.out else None
        self._found: list[Contents] = [self.hub.found] if self.hub else []
        self._found += [self.folder.contents()] if self.folder else []
        self.published = [self._named(own) for own in self._found if self._holds_this_job(own)]
        """The places that have the output already, in words."""

    @property
    def identity(self) -> str:
        """Names the job's work folder. It is unique to a user and a destination."""
        return self._identity(self.hub.identity if self.hub else None)

    @property
    def places(self) -> list[Destination]:
        return [Destination(place=own.place, on_hub=own.on_hub) for own in self._found]

    @property
    def state(self) -> State:
        folder = str(self.folder.path) if self.folder else None
        return (
            (self.hub.found.commit, self.hub.private, folder) if self.hub else (None, None, folder)
        )

    @property
    def joins(self) -> Quality | None:
        """The figures of an earlier type that the card will list, if one was measured."""
        stored = (report for own in self._found for report in own.stored.reports)
        others = (report for report in stored if report.recipe.type not in self._types)
        return next((r.quality for r in others if r.quality and self._is_same_source(r)), None)

    def has_file_named_like(self, mix: Recipe) -> bool:
        """Whether the name is taken, other than by the same mix of the same source."""
        ending = f"-{mix.type}.gguf"
        for contents in self._found if self._fingerprint else ():
            repeats = [
                name
                for report in contents.stored.reports
                if report.recipe.size == mix.size and self._is_same_source(report)
                for name in report.own_files
            ]
            names = (n for n in contents.names_in("") if n not in repeats)
            if any(unsplit_name(name).lower().endswith(ending) for name in names):
                return True
        return False

    def holding(self, recipes: Sequence[Recipe]) -> tuple[Contents, list[Report]] | None:
        """The one place, if it has this source in each of these recipes, with nothing changed."""
        (contents, *more), commit = self._found, self._repos.model.origin.commit
        found = {
            report.recipe: report
            for report in contents.stored.reports
            if self._is_same_source(report)
            or (commit and report.source == self._repos.model.origin)
        }
        if more or not found.keys() >= set(recipes):
            return None
        reports = [found[recipe] for recipe in recipes]
        files = (name for own in reports for name in own.own_files or contents.stored.files)
        intact = all(contents.is_ours(name) for name in files if holds_weights(name))
        return (contents, reports) if intact else None

    def check(self, names: Sequence[str]) -> list[Destination]:
        """What writing these files would change in each place."""
        return [self.changes(contents, names).destination for contents in self._found]

    def card_notes(self) -> tuple[str, ...]:
        """Notes on the source's card metadata that the Hub rejects."""
        return card_notes(self.cards, self._repos) if self.cards else ()

    def visibility_warnings(self) -> tuple[str, ...]:
        """Warnings about the repo's visibility. They are never published."""
        if not self.hub:
            return ()
        return visibility_warnings(self._request, self._repos, self.hub.private, self.hub.repo_id)

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Prove write access by creating the repo, and take an empty one back after a refusal."""
        if self.hub:
            # Written first, since the job may be killed while the Hub creates the repo.
            mark = self._created_mark(self.hub.identity)
            if self.hub.created or not self.hub.existed:
                mark.write_text(self.hub.repo_id, encoding="utf-8")
            self.hub.create()
            if not self.hub.created:
                mark.unlink(missing_ok=True)
            self._found[0] = self.hub.found
        try:
            # A job that started afresh has lost its claim to what an interrupted run published.
            self.published = [self._named(own) for own in self._found if self._holds_this_job(own)]
            yield
        except BitkilnError as error:
            if self.hub and (isinstance(error, PastLimit) or not isinstance(error, Interrupted)):
                self.hub.abandon()
            raise

    def upload(self, path: Path, name: str) -> Uploaded | None:
        assert self.hub
        with _work_kept():
            return self.hub.upload(path, name)

    @contextmanager
    def looked_at_again(self) -> Iterator[list[Contents]]:
        """Check the destinations again. If one was filled meanwhile, the work is kept."""
        with _work_kept(BitkilnError):
            yield [target.contents() for target in (self.hub, self.folder) if target]

    def publish(self, deliveries: Sequence[Delivery], source: str, emit: Emit) -> dict[str, Any]:
        """Commit, and then move the files to the folder. Returns the report's location fields."""
        digests = [self._record.read_text()] if self._record.exists() else []
        with new_file(self._record) as stream:
            stream.write(" ".join([*digests, *(own.report_digest for own in deliveries)]).encode())
        where: dict[str, Any] = {}
        for own in deliveries:
            seen, deleted = own.changes.contents, own.changes.deleted
            if self.hub and seen.on_hub:
                message = f"Add {source} as {', '.join(self._types)}, made by bitkiln"
                with _work_kept():
                    commit = self.hub.commit(own.files, own.uploaded, deleted, seen, message)
                where |= {"url": self.hub.url, "commit": commit, "private": self.hub.private}
            elif self.folder:
                self.folder.publish(own.files, deleted, seen)
                where["path"] = seen.place
            self.published = list(dict.fromkeys([*self.published, self._named(seen)]))
            emit(Event.of_publishing(self._named(seen)))
        return where

    def changes(self, contents: Contents, names: Sequence[str]) -> Changes:
        incoming = Incoming(
            names=names,
            types=self._types if self._fingerprint else (),
            is_same_source=self._is_same_source,
            overwrite=self._request.overwrite,
            resumed=self._holds_this_job(contents),
        )
        changes = Changes(contents, incoming)
        if self.folder and not contents.on_hub:
            self.folder.check_names(changes.places.values())
        return changes

    def _is_same_source(self, report: Report) -> bool:
        return bool(self._fingerprint and report.file and self._fingerprint.matches(report))

    @property
    def _record(self) -> Path:
        return place_of(self.identity, self._job.output_path) / (PUBLISHING + self._label)

    def _holds_this_job(self, contents: Contents) -> bool:
        recorded = self._record.read_text() if self._record.exists() else ""
        return bool(recorded) and hashlib.sha256(contents.report).hexdigest() in recorded

    def _named(self, contents: Contents) -> str:
        if self.hub and contents.on_hub:
            return f"{self.hub.url} ({'private' if self.hub.private else 'public'})"
        return contents.place

    def _identity(self, on_hub: str | None) -> str:
        """If a second destination is added on resuming, keep the work folder of the first."""
        if self._first:
            return self._first.identity
        out, near = self._request.output_path, self._job.output_path
        names = [name for name in (on_hub, out and str(out)) if name]
        return next((name for name in names if place_of(name, near).exists()), names[0])

    def _created_mark(self, on_hub: str) -> Path:
        return place_of(self._identity(on_hub), self._job.output_path) / (_CREATED + self._label)


def stamp_of(states: Iterable[State]) -> str:
    """A stamp that changes with the destinations' contents or visibility."""
    seen = set()
    for commit, private, folder in states:
        files = []
        with suppress(OSError):
            names = files_under(Path(folder)) if folder else []
            stats = ((name, Path(folder or "", name).stat()) for name in names)
            files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
        seen.add(ascii((commit, private, files)))
    return hashlib.sha256("".join(sorted(seen)).encode()).hexdigest()


def take_back(folder: Path, access: Access) -> None:
    """Delete the repos that the job of this work folder created, if they are still empty."""
    for mark in folder.glob(f"{_CREATED}*"):
        with suppress(BitkilnError, OSError):
            HubTarget(
                mark.read_text(encoding="utf-8"),
                access,
                private=False,
                created_earlier=lambda identity: True,
            ).abandon()


@contextmanager
def _work_kept(after: type[BitkilnError] = Refused) -> Iterator[None]:
    """A full storage quota or a withdrawn right can be fixed, so keep the work folder."""
    try:
        yield
    except Interrupted:
        raise
    except after as refusal:
        raise Interrupted(refusal.message, " Finished work is kept.") from None
