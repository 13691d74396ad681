"""Moving a finished output into a local folder: all of it, or nothing."""

import errno
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from posixpath import join

from bitkiln.parsing.values import clean_text
from bitkiln.records.advice import Message, Use
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.file_names import CARD_FILE
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.digests import Identity, file_identity, file_sha256
from bitkiln.storage.disk import full_disk_interrupts, is_writable, nearest_existing
from bitkiln.storage.publish.contents import LARGEST_TEXT, Contents
from bitkiln.storage.repo import Repo

_SCRATCH = ".bitkiln-publish-"
_ANOTHER = Message(Use("out"), ".")
# The report is written last, but a copy or a checkout writes a folder's files in any order.
_COPYING_SECONDS = 0.1


class FolderContents(Contents):
    on_hub = False

    def __init__(self, path: Path, sources: Collection[Path] = ()) -> None:
        """`sources` are folders and link targets that the job reads, and so never changes."""
        self.place, self._root, self._sources = str(path), path.resolve(), sources
        self._seen: dict[str, Identity | None] = {}

    @property
    def empty(self) -> bool:
        return all(name.startswith(_SCRATCH) for name in self.names_in(""))

    def size_of(self, name: str) -> int | None:
        found = self._seen.setdefault(name, file_identity(self._root / name, follow=False))
        return found and found.size

    def names_in(self, folder: str) -> list[str]:
        return sorted(join(folder, path.name) for path in (self._root / folder).glob("*"))

    def read(self, name: str) -> bytes | None:
        fits = self._is_plain(name) and (self.size_of(name) or 0) <= LARGEST_TEXT
        return (self._root / name).read_bytes() if fits else None

    def sha256(self, name: str) -> str | None:
        return file_sha256(self._root / name) if self._is_plain(name) else None

    def is_newer_than_report(self, name: str) -> bool:
        mine, report = ((self._root / own).lstat().st_mtime for own in (name, REPORT_FILE))
        return mine > report + _COPYING_SECONDS or not self._is_plain(name)

    def changed(self) -> list[str]:
        """Of the files that were looked at, those that are no longer as they were then."""
        now = {name: file_identity(self._root / name, follow=False) for name in self._seen}
        return [name for name, found in self._seen.items() if now[name] != found]

    def _is_plain(self, name: str) -> bool:
        path = self._root / name
        is_file = self.has(name) and stat.S_ISREG(path.lstat().st_mode) and path.resolve() == path
        return is_file and path not in self._sources and path.parent not in self._sources


class FolderTarget:
    """The constructor refuses a place that can take no output, and writes nothing."""

    def __init__(self, path: str | os.PathLike[str], sources: Sequence[Repo] = ()) -> None:
        if not (text := clean_text("out", path)):
            raise BitkilnError("The output folder has no name. Give one.")
        self._sources = [repo.folder.resolve() for repo in sources if repo.folder]
        files = (repo.folder / name for repo in sources if repo.folder for name in repo.files)
        self._linked = [file.resolve() for file in files if file.is_symlink()]
        try:
            self.path = Path(text).expanduser().absolute()
            self._real = self.path.resolve()
            self._check()
        except (OSError, RuntimeError, ValueError) as error:
            raise BitkilnError(f"{text} cannot be used: {error}. ", _ANOTHER) from None

    def contents(self) -> FolderContents:
        return FolderContents(self.path, {*self._sources, *self._linked})

    def check_names(self, names: Iterable[str]) -> None:
        for name in names:
            path = self._real / name
            linked = path.parent.resolve() != path.parent
            if linked or path.is_dir() or not nearest_existing(path.parent).is_dir():
                raise BitkilnError(
                    f"{self.path} has a folder, file or link in the way of {name}. ", _ANOTHER
                )
            if self._is_source(path.parent):
                raise BitkilnError(f"{self.path / name} is part of the source. ", _ANOTHER)

    def publish(self, files: Mapping[str, Path], deleted: Sequence[str], seen: Contents) -> None:
        """Move the files in. After a failure, both they and the folder are as they were."""
        assert isinstance(seen, FolderContents)
        try:
            with full_disk_interrupts():
                self._move_in(files, deleted, seen)
        except OSError as error:
            raise Interrupted(
                f"The output cannot be moved to {self.path}: {error.strerror or error}. "
                "Correct that and run it again: finished work is kept."
            ) from None

    def _check(self) -> None:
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

    def _is_source(self, folder: Path) -> bool:
        return folder.exists() and any(s.exists() and folder.samefile(s) for s in self._sources)

    def _move_in(
        self, files: Mapping[str, Path], deleted: Sequence[str], seen: FolderContents
    ) -> None:
        exists = self._real.exists()
        scratch = _new_scratch(self._real if exists else self._real.parent)
        try:
            with ExitStack() as undo:
                for name, path in files.items():
                    _bring(path, scratch / "new" / name, undo)
                if changed := seen.changed():
                    raise Interrupted(
                        f"{self.path / changed[0]} changed while the output was being saved, so "
                        "the folder was left as it is. Run it again: finished work is kept."
                    )
                if exists:
                    self._swap(scratch / "new", scratch / "old", list(files), deleted, undo)
                else:
                    _move(scratch / "new", self._real, undo)
                undo.pop_all()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _swap(
        self, new: Path, old: Path, names: list[str], deleted: Sequence[str], undo: ExitStack
    ) -> None:
        """Old files all leave before new ones come, so even a kill leaves no mix that loads.

        The report and the card are replaced in one step each, and so are never missing.
        """
        present = [name for name in (*deleted, *names) if os.path.lexists(self._real / name)]
        staying = [name for name in present if name == REPORT_FILE or name.endswith(CARD_FILE)]
        for name in sorted(present, key=_arrival, reverse=True):
            if name in deleted or name not in staying:
                _move(self._real / name, old / name, undo)
        for name in sorted(names, key=_arrival):
            if name in staying:
                (old / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self._real / name, old / name)
                undo.callback((old / name).replace, self._real / name)
            _move(new / name, self._real / name, undo)
        for folder in sorted(
            {p for name in deleted for p in Path(name).parents[:-1]}, reverse=True
        ):
            with suppress(OSError):
                (self._real / folder).rmdir()


def _arrival(name: str) -> tuple[bool, bool, str]:
    """The report comes first, as it says what is ours; configs last, as loaders begin there."""
    return name != REPORT_FILE, name.endswith(("config.json", "model_index.json")), name


def _bring(source: Path, target: Path, undo: ExitStack) -> None:
    """From another filesystem it is a copy."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        _move(source, target, undo)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.copyfile(source, target)


def _move(source: Path, target: Path, undo: ExitStack) -> None:
    for folder in reversed(target.parents):
        if not folder.exists():
            folder.mkdir()
            undo.callback(folder.rmdir)
    source.replace(target)
    undo.callback(target.replace, source)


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
