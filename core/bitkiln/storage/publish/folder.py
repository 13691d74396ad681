"""Moving a finished output into a local folder: all of it, or nothing."""

import errno
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from posixpath import dirname

from bitkiln.records.advice import Message, Use
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.recipe import clean_text
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.disk import files_under, full_disk_interrupts, is_writable, nearest_existing
from bitkiln.storage.publish.files import LARGEST_REPORT, is_loaded, listed_in
from bitkiln.storage.publish.siblings import Contents, Siblings
from bitkiln.storage.repo import Repo

_SCRATCH = ".bitkiln-publish-"
_ANOTHER = Message(Use("out"), ".")


class FolderTarget:
    """`own_report` gives the report that an interrupted run of the same job was moving in."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool,
        sources: Sequence[Repo],
        own_report: Callable[[], bytes | None] = lambda: None,
        siblings: Siblings | None = None,
    ) -> None:
        self._siblings = siblings
        if not (text := clean_text("out", path)):
            raise BitkilnError("The output folder has no name. Give one.")
        self._overwrite, self._own_report = overwrite, own_report
        self._sources = {repo.folder: repo for repo in sources if repo.folder}
        try:
            self.path = Path(text).expanduser().absolute()
            self._real = self.path.resolve()
            self.check()
        except (OSError, RuntimeError, ValueError) as error:
            raise BitkilnError(f"{text} cannot be used: {error}. ", _ANOTHER) from None

    def contents(self) -> Contents:
        return Contents(str(self.path), self._report(), self._written_before())

    def check_names(self, names: Sequence[str]) -> None:
        """Refuse an output that would harm, or be confused with, files that we did not write."""
        if not self._real.is_dir():
            return
        ours = self._written_before()
        theirs = {
            (folder / name).resolve() for folder, s in self._sources.items() for name in s.files
        }
        for name in names:
            path = self._real / name
            if self._is_blocked(path):
                raise BitkilnError(
                    f"{self.path} has a folder, file or link in the way of {name}. ", _ANOTHER
                )
            if (path in theirs and name not in ours) or self._is_source(path.parent):
                raise BitkilnError(f"{self.path / name} is part of the source. ", _ANOTHER)
        for folder in sorted({dirname(name) for name in names if is_loaded(name)}):
            found = {p.relative_to(self._real).as_posix() for p in (self._real / folder).glob("*")}
            if foreign := sorted(filter(is_loaded, found - ours - set(names))):
                raise BitkilnError(
                    f"{self.path} holds {foreign[0]}, which bitkiln did not write and will not "
                    "delete, and which a loader could take for the new model's. "
                    "Move it away, or ",
                    Use("out"),
                    ".",
                )

    def publish(self, staging: Path) -> None:
        """Move the tree in. After a failure, both it and the folder are as they were."""
        names = files_under(staging)
        try:
            # The folder may have been filled while the job ran; that must not cost the work.
            self.check()
            self.check_names(names)
        except BitkilnError as error:
            raise Interrupted(error.message) from None
        try:
            with full_disk_interrupts():
                self._move_in(staging, names)
        except OSError as error:
            raise Interrupted(
                f"The output cannot be moved to {self.path}: {error.strerror or error}. "
                "Correct that and run it again: finished work is kept."
            ) from None
        shutil.rmtree(staging, ignore_errors=True)

    def check(self) -> None:
        real = self._real
        if self._is_source(real):
            raise BitkilnError(f"{self.path} is the source, which is never overwritten. ", _ANOTHER)
        for place in (real, *real.parents):
            if place.name == "snapshots" and place.parent.name.startswith(
                ("models--", "datasets--")
            ):
                raise BitkilnError(f"{self.path} is inside the Hugging Face cache. ", _ANOTHER)
        existing = nearest_existing(real)
        if not existing.is_dir():
            raise BitkilnError(f"{existing} is a file, not a folder. ", _ANOTHER)
        if not is_writable(existing):
            raise BitkilnError(f"{existing} cannot be written to. ", _ANOTHER)
        entries = real.iterdir() if existing == real else ()
        filled = any(not entry.name.startswith(_SCRATCH) for entry in entries)
        taken = filled and not self._overwrite and self._report() != self._own_report()
        if taken and not (self._siblings and self._siblings.admit(self.contents())):
            raise BitkilnError(
                f"{self.path} already exists and is not empty. ",
                Use("out"),
                ", or ",
                Use("overwrite", True),
                ".",
                about="overwrite",
            )

    def _is_source(self, folder: Path) -> bool:
        return folder.exists() and any(s.exists() and folder.samefile(s) for s in self._sources)

    def _is_blocked(self, path: Path) -> bool:
        linked = path.parent.resolve() != path.parent
        return linked or path.is_dir() or not nearest_existing(path.parent).is_dir()

    def _report(self) -> bytes:
        with suppress(OSError), (self._real / REPORT_FILE).open("rb") as stream:
            return stream.read(LARGEST_REPORT)
        return b""

    def _written_before(self) -> set[str]:
        names = listed_in(self._report())
        paths = {name: self._real / name for name in names}
        return {
            name
            for name, path in paths.items()
            if os.path.lexists(path)
            and not self._is_blocked(path)
            and not self._is_source(path.parent)
        }

    def _move_in(self, staging: Path, names: list[str]) -> None:
        exists = self._real.exists()
        scratch = _new_scratch(self._real if exists else self._real.parent)
        try:
            incoming = scratch / "new"
            with ExitStack() as undo:
                try:
                    _move(staging, incoming, undo)
                except OSError as error:
                    if error.errno != errno.EXDEV:
                        raise
                    for name in names:
                        (incoming / name).parent.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(staging / name, incoming / name)
                if exists:
                    self._swap(incoming, scratch / "old", names, undo)
                else:
                    _move(incoming, self._real, undo)
                undo.pop_all()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _swap(self, incoming: Path, outgoing: Path, names: list[str], undo: ExitStack) -> None:
        """Old files all leave before new ones come, so even a kill leaves no mix that loads."""
        kept = self._siblings.kept(self.contents()) if self._siblings else set()
        leaving = self._written_before() - kept
        leaving |= {n for n in names if os.path.lexists(self._real / n)}
        for name in sorted(leaving, key=_arrival, reverse=True):
            _move(self._real / name, outgoing / name, undo)
        for name in sorted(names, key=_arrival):
            _move(incoming / name, self._real / name, undo)
        for folder in sorted(
            {p for name in leaving for p in Path(name).parents[:-1]}, reverse=True
        ):
            with suppress(OSError):
                (self._real / folder).rmdir()


def _arrival(name: str) -> tuple[bool, bool, str]:
    """The report comes first, as it says what is ours; configs last, as loaders begin there."""
    return name != REPORT_FILE, name.endswith(("config.json", "model_index.json")), name


def _move(source: Path, target: Path, undo: ExitStack) -> None:
    for folder in reversed(target.parents):
        if not folder.exists():
            folder.mkdir()
            undo.callback(folder.rmdir)
    source.rename(target)
    undo.callback(target.rename, source)


def _new_scratch(parent: Path) -> Path:
    """Also clears away those of processes that were killed."""
    import psutil

    parent.mkdir(parents=True, exist_ok=True)
    for old in parent.glob(f"{_SCRATCH}*"):
        owner = old.name.removeprefix(_SCRATCH).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(old, ignore_errors=True)
    scratch = parent / f"{_SCRATCH}{os.getpid()}-{os.urandom(4).hex()}"
    scratch.mkdir()
    return scratch
