"""Where a job's output goes: a folder, a Hub repo, or both."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.report import Report
from bitkiln.records.request import Request
from bitkiln.steps.snippet import loading_snippet
from bitkiln.steps.source import Repos
from bitkiln.steps.workspace import Workspace
from bitkiln.storage.folder_target import FolderTarget
from bitkiln.storage.hub_target import HubTarget, Uploaded, default_repo_name


class Targets:
    """Making one checks everything and changes nothing."""

    def __init__(self, request: Request, repos: Repos) -> None:
        if request.out is None and request.push is None:
            raise BitkilnError("Say where the output goes, with --out DIR or --push REPO.")
        self.folder: FolderTarget | None = None
        self.hub: HubTarget | None = None
        if request.out:
            self.folder = FolderTarget(request.out, overwrite=request.overwrite, sources=repos.all)
        if request.push is not None:
            self.hub = HubTarget(
                request.push or default_repo_name(repos.all[-1].name, request.recipe.type),
                request.access,
                private=request.private,
                overwrite=request.overwrite,
                sources=repos.all,
            )

    @property
    def identity(self) -> str:
        """The same for the same user's same destination, and for no one else's."""
        hub = self.hub and (self.hub.user, self.hub.repo_id.lower())
        return repr((hub, self.folder and str(self.folder.path)))

    @property
    def location(self) -> str:
        """What the card's snippet loads."""
        assert (target := self.hub or self.folder)
        return target.repo_id if isinstance(target, HubTarget) else f"./{target.path.name}"

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Prove write access by creating the repo, and take an empty one back after a refusal."""
        if self.hub:
            self.hub.create()
        try:
            yield
        except BitkilnError as error:
            if self.hub and not isinstance(error, Interrupted):
                self.hub.abandon()
            raise

    def publish(self, space: Workspace, report: Report) -> Report:
        if self.hub:
            marks = (space.recall(f"uploaded-{part.file}", Uploaded) for part in space.plan.parts)
            gone = [mark for mark in marks if mark and not (space.output / mark.name).exists()]
            message = f"Add {report.source.name} as {report.recipe.type}, made by bitkiln"
            commit = self.hub.commit(space.output, gone, message)
            report = replace(report, url=self.hub.url, commit=commit)
        if self.folder:
            self.folder.publish(space.output)
            report = replace(report, path=str(self.folder.path))
            if not self.hub:
                report = replace(report, snippet=loading_snippet(space.plan, str(self.folder.path)))
        return report
