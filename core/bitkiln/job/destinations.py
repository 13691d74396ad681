"""Where one of a job's outputs goes: a folder, a Hub repo, or both."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bitkiln.output.delivery import planned_files, prepare_delivery
from bitkiln.output.report import report_of
from bitkiln.planning.several import Output
from bitkiln.records.access import Access
from bitkiln.records.advice import Option
from bitkiln.records.destination import Destination
from bitkiln.records.errors import BitkilnError, Interrupted, PastLimit
from bitkiln.records.events import Emit, Event
from bitkiln.records.files import left_out, missing_weights
from bitkiln.records.plan import Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln.records.results.report import Report
from bitkiln.source.licence import merged_card
from bitkiln.source.open import Repos
from bitkiln.storage.disk import files_under, new_file
from bitkiln.storage.hub.calls import Refused
from bitkiln.storage.publish.changes import Changes, Incoming
from bitkiln.storage.publish.contents import Contents
from bitkiln.storage.publish.folder import FolderTarget
from bitkiln.storage.publish.hub import HubTarget, Uploaded, default_repo_name
from bitkiln.storage.publish.metadata import CardCheck
from bitkiln.storage.work_folder import place_of
from bitkiln.workspace import Workspace, variant_folder

# Lists the digest of each report that the job began to publish. A rerun knows its output by them.
PUBLISHING = "publishing.txt"
# Starts the name of a file that holds the id of a repo which this job created.
_CREATED = "created-"

State = tuple[str | None, bool | None, str | None]
"""A repo's commit and whether it is private, and a folder."""


class Destinations:
    """The constructor checks that they can be written to, and writes nothing."""

    def __init__(
        self,
        output: Output,
        repos: Repos,
        job: Request | None = None,
        first: "Destinations | None" = None,
    ) -> None:
        """`job` is the whole request. Its `first` destinations name the work folder."""
        request = output.request
        if request.out is None and request.push is None:
            raise BitkilnError(
                "Say where the output goes, with ", Option("out"), " or ", Option("push"), "."
            )
        self._request, self._repos, self._job, self._first = request, repos, job or request, first
        self._cards = CardCheck(request.access.token)
        self._label, self._fingerprint = output.label, output.fingerprint
        self.types = [recipe.name for recipe in request.recipes]
        self.hub: HubTarget | None = None
        if request.push is not None:
            self.hub = HubTarget(
                request.push or default_repo_name(repos.all[-1].model_name, output.label),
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

    @classmethod
    def of_each(cls, outputs: Sequence[Output], repos: Repos, job: Request) -> list["Destinations"]:
        """In an order that does not depend on the order of the types."""
        found: list[Destinations] = []
        for output in sorted(outputs, key=lambda output: output.label):
            found.append(cls(output, repos, job, found[0] if found else None))
        return found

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
    def joins_measured(self) -> bool:
        """Whether the card will list an earlier type that was measured."""
        stored = (report for own in self._found for report in own.stored.reports)
        others = (report for report in stored if report.recipe.type not in self.types)
        return any(report.quality and self._is_same_source(report) for report in others)

    def has_file_named_like(self, mix: Recipe) -> bool:
        """The same mix of the same source does not count: asking for that again is a repeat."""
        ending = f"-{mix.type}.gguf"
        for contents in self._found if self._fingerprint else ():
            repeats = [
                report.file
                for report in contents.stored.reports
                if report.recipe.size == mix.size and self._is_same_source(report)
            ]
            if any(n.lower().endswith(ending) and n not in repeats for n in contents.names_in("")):
                return True
        return False

    def check(self, plan: Plan) -> list[Destination]:
        """What the job will change in each place. Refuses what would cost someone a file."""
        own = [variant for variant in plan.variants if variant.recipe.name in self.types]
        names = planned_files(own, joins_measured=self.joins_measured)
        return [self._changes(contents, names).destination for contents in self._found]

    def card_notes(self) -> tuple[str, ...]:
        """What the Hub will not take from the source's card, found out before any work."""
        return _card_notes(self._cards, self._repos) if self.hub else ()

    def visibility_warnings(self) -> tuple[str, ...]:
        """For the user alone: they are in no published file."""
        if not self.hub:
            return ()
        return _visibility_warnings(self._request, self._repos, self.hub.private, self.hub.repo_id)

    @contextmanager
    def reserved(self, plan: Plan) -> Iterator[None]:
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
            self.check(plan)
            yield
        except BitkilnError as error:
            if self.hub and (isinstance(error, PastLimit) or not isinstance(error, Interrupted)):
                self.hub.abandon()
            raise

    def upload(self, path: Path, name: str) -> Uploaded | None:
        assert self.hub
        with _work_kept():
            return self.hub.upload(path, name)

    def prepare(self, workspaces: Sequence[Workspace]) -> None:
        """Write each place's card and report, for what it holds by now."""
        fingerprint = self._fingerprint.value if self._fingerprint else None
        self._reports = [report_of(workspace, fingerprint) for workspace in workspaces]
        # A place may have been filled while the job ran, and that must not cost the work.
        with _work_kept(BitkilnError):
            found = [target.contents() for target in (self.hub, self.folder) if target]
            location = self.hub.repo_id if self.hub else f"./{Path(found[0].place).name}"
            check = self._cards if self.hub else None
            self._deliveries = [
                prepare_delivery(
                    workspaces, self._reports, partial(self._changes, contents), location, check
                )
                for contents in found
            ]
        files = (path for own in self._deliveries for path in own.files.values())
        workspaces[0].marks.watch(
            "card", (p for p in files if p.is_relative_to(workspaces[0].folder))
        )

    def publish(self, workspaces: Sequence[Workspace], emit: Emit) -> list[Report]:
        """The repo comes first, since the folder takes the files. `emit` hears of each."""
        for workspace in workspaces:
            record = workspace.folder / PUBLISHING
            digests = [record.read_text()] if record.exists() else []
            with new_file(record) as stream:
                stream.write(
                    " ".join([*digests, *(d.report_digest for d in self._deliveries)]).encode()
                )
        where: dict[str, Any] = {}
        for own in self._deliveries:
            seen, deleted = own.changes.contents, own.changes.deleted
            if self.hub and seen.on_hub:
                source = workspaces[0].plan.source.name
                message = f"Add {source} as {', '.join(self.types)}, made by bitkiln"
                with _work_kept():
                    commit = self.hub.commit(own.files, own.uploaded, deleted, seen, message)
                where |= {"url": self.hub.url, "commit": commit, "private": self.hub.private}
            elif self.folder:
                self.folder.publish(own.files, deleted, seen)
                where["path"] = seen.place
            self.published = list(dict.fromkeys([*self.published, self._named(seen)]))
            emit(Event.of_publishing(self._named(seen)))
        pairs = zip(workspaces, self._reports, strict=True)
        return [self._result(workspace, replace(report, **where)) for workspace, report in pairs]

    def _result(self, workspace: Workspace, report: Report) -> Report:
        """With what is for the user alone."""
        plan, first, runtime = workspace.plan, self._deliveries[0], self._job.goal.runtime
        place, notes = first.changes.contents.place, (n for d in self._deliveries for n in d.notes)
        warnings = (*report.warnings, *missing_weights(plan.files), *self.visibility_warnings())
        return replace(
            report,
            files=first.stored.files,
            manifest=first.stored.digests,
            destinations=tuple(own.changes.destination for own in self._deliveries),
            snippet=workspace.format.snippet(plan, place),
            run_line=workspace.format.run_line(plan, place, runtime) if runtime else None,
            notes=tuple(dict.fromkeys([*report.notes, *notes, *left_out(plan.files)])),
            warnings=tuple(dict.fromkeys(warnings)),
        )

    def _changes(self, contents: Contents, names: Sequence[str]) -> Changes:
        incoming = Incoming(
            names=names,
            types=self.types if self._fingerprint else (),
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

    def _holds_this_job(self, contents: Contents) -> bool:
        root = place_of(self.identity, self._job.output_path)
        record = variant_folder(root, self.types[0], bool(self._job.others)) / PUBLISHING
        return record.exists() and hashlib.sha256(contents.report).hexdigest() in record.read_text()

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
    """It changes when what the destinations hold does, or who may see it."""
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


def push_notes(output: Output, repos: Repos) -> tuple[str, ...]:
    """What a plan can say about publishing. It needs no token, and refuses no target."""
    if (request := output.request).push is None:
        return ()
    private, name = request.private, "The new repo"
    cards: tuple[str, ...] = ()
    if not private:
        with suppress(BitkilnError):
            looking = Output(replace(request, out=None), output.label)
            hub = Destinations(looking, repos).hub
            assert hub
            private, name = hub.private, hub.repo_id
    with suppress(BitkilnError):
        cards = _card_notes(CardCheck(request.access.token), repos)
    return _visibility_warnings(request, repos, private, name) + cards


def _card_notes(cards: CardCheck, repos: Repos) -> tuple[str, ...]:
    return tuple(cards.repair(merged_card(repos)[0].metadata)[1])


def _visibility_warnings(
    request: Request, repos: Repos, private: bool, name: str
) -> tuple[str, ...]:
    if private and not request.private:
        return (
            f"{name} exists and is private, and stays private though a public repo was asked "
            "for. To publish it, change its visibility in its settings.",
        )
    return tuple(
        f"{repo.name} is private or gated, but the output is public, and anyone can download it "
        "without accepting any terms. Check that its licence allows that, or use a private repo."
        for repo in repos.all
        if repo.restricted and not private
    )


@contextmanager
def _work_kept(after: type[BitkilnError] = Refused) -> Iterator[None]:
    """A full storage quota or a withdrawn right can be fixed, so keep the work folder."""
    try:
        yield
    except Interrupted:
        raise
    except after as refusal:
        raise Interrupted(refusal.message, " Finished work is kept.") from None
