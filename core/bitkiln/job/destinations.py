"""Where a job's output goes: a folder, a Hub repo, or both."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitkiln.planning.several import Output
from bitkiln.records.access import Access
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError, Interrupted, PastLimit
from bitkiln.records.request import Request
from bitkiln.records.results.report import Report
from bitkiln.records.version import REPORT_FILE
from bitkiln.source.fingerprint import fingerprint
from bitkiln.source.licence import merged_card
from bitkiln.source.open import Repos
from bitkiln.source.side_files import CARD_FILE
from bitkiln.storage.disk import files_under, link_or_move, new_file
from bitkiln.storage.hub.calls import Refused
from bitkiln.storage.publish.folder import FolderTarget
from bitkiln.storage.publish.hub import HubTarget, Uploaded, default_repo_name
from bitkiln.storage.publish.metadata import CardCheck
from bitkiln.storage.publish.siblings import Siblings
from bitkiln.storage.work_folder import place_of
from bitkiln.workspace import Workspace, upload_mark, variant_folder

# A copy of the report, by which a rerun knows a target that this very job has filled.
PUBLISHING = "publishing.json"
# Starts the name of a file that holds the id of a repo which this job created.
_CREATED = "created-"


class Destinations:
    """The constructor checks the destinations, and writes nothing."""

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
        self._label = output.label
        self.types = [recipe.name for recipe in request.recipes]
        self.siblings: Siblings | None = None
        if output.shared:
            self.siblings = Siblings(fingerprint(repos, self._job.output_path), self.types)
        self.folder: FolderTarget | None = None
        self.hub: HubTarget | None = None
        if request.push is not None:
            self.hub = HubTarget(
                request.push or default_repo_name(repos.all[-1].name, output.label),
                request.access,
                private=request.private,
                overwrite=request.overwrite,
                sources=repos.all,
                own_report=self._own_report,
                siblings=self.siblings,
                created_earlier=lambda on_hub: self._created_mark(on_hub).exists(),
            )
        if request.out:
            self.folder = FolderTarget(
                request.out,
                overwrite=request.overwrite,
                sources=repos.all,
                own_report=lambda: self._own_report(self.hub.identity if self.hub else None),
                siblings=self.siblings,
            )
        if self.siblings:
            self.siblings.look_in([t.contents() for t in (self.hub, self.folder) if t])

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
    def location(self) -> str:
        """What the card's snippet loads."""
        target = self.hub or self.folder
        assert target
        return target.repo_id if isinstance(target, HubTarget) else f"./{target.path.name}"

    @property
    def state(self) -> tuple[str | None, str | None]:
        """For `stamp_of`."""
        commit = self.hub.found_commit if self.hub else None
        return commit, str(self.folder.path) if self.folder else None

    def card_notes(self) -> tuple[str, ...]:
        """What the Hub will not take from the source's card, found out before any work."""
        return _card_notes(self._cards, self._repos) if self.hub else ()

    def visibility_warnings(self) -> tuple[str, ...]:
        """For the user alone: they are in no published file."""
        if not self.hub:
            return ()
        return _visibility_warnings(self._request, self._repos, self.hub.private, self.hub.repo_id)

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Prove write access by creating the repo, and take an empty one back after a refusal."""
        if self.folder:
            self.folder.check()
        if self.hub:
            # Written first, since the job may be killed while the Hub creates the repo.
            mark = self._created_mark(self.hub.identity)
            if self.hub.created or not self.hub.existed:
                mark.write_text(self.hub.repo_id, encoding="utf-8")
            self.hub.create()
            if not self.hub.created:
                mark.unlink(missing_ok=True)
        try:
            yield
        except BitkilnError as error:
            if self.hub and (isinstance(error, PastLimit) or not isinstance(error, Interrupted)):
                self.hub.abandon()
            raise

    def upload(self, path: Path, name: str) -> Uploaded | None:
        assert self.hub
        with _work_kept():
            return self.hub.upload(path, name)

    def publish(self, workspaces: Sequence[Workspace], reports: Sequence[Report]) -> list[Report]:
        """The first workspace's output has the card, and each has its type's weights."""
        first, where = workspaces[0], dict[str, Any]()
        for workspace in workspaces:
            with new_file(workspace.folder / PUBLISHING) as stream:
                stream.write((first.output / REPORT_FILE).read_bytes())
        notes: Sequence[str] = ()
        if self.hub:
            with _work_kept():
                card = first.output / CARD_FILE
                text, notes = self._cards.repair_card(card.read_text(encoding="utf-8"))
                card.write_text(text, encoding="utf-8", newline="\n")
        staging = _staged(workspaces)
        if self.hub:
            marks = (first.load_mark(upload_mark(part), Uploaded) for part in first.plan.parts)
            gone = [mark for mark in marks if mark and not (staging / mark.name).exists()]
            message = f"Add {first.plan.source.name} as {', '.join(self.types)}, made by bitkiln"
            with _work_kept():
                commit = self.hub.commit(staging, gone, message)
            where |= {"url": self.hub.url, "commit": commit, "private": self.hub.private}
        if self.folder:
            self.folder.publish(staging)
            where["path"] = str(self.folder.path)
        published = []
        for workspace, report in zip(workspaces, reports, strict=True):
            if not self.hub:
                where["snippet"] = workspace.format.snippet(workspace.plan, where["path"])
            if runtime := self._job.goal.runtime:
                place = self.hub.repo_id if self.hub else where["path"]
                where["run_line"] = workspace.format.run_line(workspace.plan, place, runtime)
            where["notes"] = tuple(dict.fromkeys([*report.notes, *notes]))
            where["warnings"] = report.warnings + self.visibility_warnings()
            published.append(replace(report, **where))
        return published

    def _identity(self, on_hub: str | None) -> str:
        """If a second destination is added on resuming, keep the work folder of the first."""
        if self._first:
            return self._first.identity
        out, near = self._request.output_path, self._job.output_path
        names = [name for name in (on_hub, out and str(out)) if name]
        return next((name for name in names if place_of(name, near).exists()), names[0])

    def _created_mark(self, on_hub: str) -> Path:
        return place_of(self._identity(on_hub), self._job.output_path) / (_CREATED + self._label)

    def _own_report(self, on_hub: str | None) -> bytes | None:
        root = place_of(self._identity(on_hub), self._job.output_path)
        folder = variant_folder(root, self.types[0], bool(self._job.others))
        with suppress(OSError):
            return (folder / PUBLISHING).read_bytes()
        return None


def stamp_of(states: Iterable[tuple[str | None, str | None]]) -> str:
    """Of each destination's commit and folder. It changes when what they hold does."""
    seen = set()
    for commit, folder in states:
        files = []
        with suppress(OSError):
            stats = (
                ((name, Path(folder, name).stat()) for name in files_under(Path(folder)))
                if folder
                else ()
            )
            files = sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)
        seen.add(ascii((commit, files)))
    return hashlib.sha256("".join(sorted(seen)).encode()).hexdigest()


def take_back(folder: Path, access: Access) -> None:
    """Delete the repos that the job of this work folder created, if they are still empty."""
    for mark in folder.glob(f"{_CREATED}*"):
        with suppress(BitkilnError, OSError):
            HubTarget(
                mark.read_text(encoding="utf-8"),
                access,
                private=False,
                overwrite=True,
                sources=(),
                created_earlier=lambda identity: True,
            ).abandon()


def _staged(workspaces: Sequence[Workspace]) -> Path:
    """A folder that holds all that is published."""
    first, *others = workspaces
    if not others:
        return first.output
    shutil.rmtree(staging := first.folder / "staging", ignore_errors=True)
    files = [(first, name) for name in files_under(first.output)]
    for workspace, name in files + [(w, part.file) for w in others for part in w.plan.parts]:
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        link_or_move(workspace.output / name, staging / name)
    return staging


def push_notes(output: Output, repos: Repos) -> tuple[str, ...]:
    """What a plan can say about publishing. It needs no token, and refuses no target."""
    if (request := output.request).push is None:
        return ()
    private, name = request.private, "The new repo"
    cards: tuple[str, ...] = ()
    if not private:
        with suppress(BitkilnError):
            looking = Output(replace(request, out=None, overwrite=True), output.label, False)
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
def _work_kept() -> Iterator[None]:
    """A full storage quota or a withdrawn right can be fixed, so keep the work folder."""
    try:
        yield
    except Refused as refusal:
        raise Interrupted(refusal.message, " Finished work is kept.") from None
