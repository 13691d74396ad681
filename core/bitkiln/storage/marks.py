"""The records of finished work in a folder, each with the digests of the files that it made."""

import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bitkiln.records.errors import Interrupted
from bitkiln.storage.durable import Stamp, read_record, sha256, stamp, sync, write_record

_FILES = "_files"
_LARGE = 1 << 26


class Marks:
    """A mark records that one step is finished. A resumed job checks its files' digests.

    A running job checks their sizes and times before each new mark, so that no step built on a
    changed file gets marked. `check_inputs` raises if a file outside the folder has changed.
    """

    def __init__(self, folder: Path, check_inputs: Callable[[], None]) -> None:
        self._root, self._folder = folder, folder / "done"
        self._folder.mkdir(exist_ok=True)
        self._check_inputs = check_inputs
        self._watched: dict[str, dict[Path, Stamp | None]] = {}
        self._pending: dict[str, tuple[dict[str, Any], Future[None]]] = {}
        self._background = ThreadPoolExecutor(1, "mark")
        self._lock = threading.RLock()

    def add(
        self, name: str, fields: Mapping[str, Any], files: Iterable[Path], synced: bool = False
    ) -> None:
        """`synced` files are flushed already. Large ones are then hashed in the background."""
        self.settle(name)
        stamps = {path: stamp(path) for path in files}
        with self._lock:
            self._watched[name] = stamps
        self.check()
        if synced and sum(found[0] for found in stamps.values() if found) > _LARGE:
            writing = self._background.submit(self._write, name, fields, stamps)
            self._pending[name] = dict(fields), writing
            return
        for path in stamps:
            sync(path)
        self._write(name, fields, stamps)

    def swap_in(self, name: str, partial: Path, path: Path, fields: Mapping[str, Any]) -> None:
        """Replace a mark's file. The old file stays valid until the new one is hashed."""
        self.check()
        sync(partial)
        known, value = stamp(partial), sha256(partial)
        partial.replace(path)
        self._write(name, fields, {path: known}, lambda _: value)

    def watch(self, name: str, files: Iterable[Path]) -> None:
        """Watch files that have no mark because every run rewrites them."""
        with self._lock:
            self._watched[f"/{name}"] = {path: stamp(path) for path in files if path.is_file()}

    def has(self, name: str) -> bool:
        return name in self._pending or self._path(name).exists()

    def get(self, name: str) -> dict[str, Any] | None:
        if pending := self._pending.get(name):
            return pending[0]
        if (fields := read_record(self._path(name))) is None and self.has(name):
            raise self._damaged(self._path(name))
        return fields

    def names(self) -> list[str]:
        return sorted(path.stem.replace("+", "/") for path in self._folder.glob("*.json"))

    def forget(self, *names: str) -> None:
        self.settle(*names)
        with self._lock:
            for name in names:
                self._watched.pop(name, None)
                self._path(name).unlink(missing_ok=True)

    def release(self, name: str) -> None:
        """Keep the mark, though its files are about to be deleted."""
        self.settle(name)
        if (fields := self.get(name)) and fields[_FILES]:
            self.add(name, fields, ())

    def settle(self, *names: str) -> None:
        """Wait until these marks are on disk."""
        for name in names:
            if pending := self._pending.get(name):
                pending[1].result()
                self._pending.pop(name, None)

    def settle_all(self) -> None:
        self.settle(*self._pending)

    def check(self) -> None:
        self._check_inputs()
        with self._lock:
            for stamps in self._watched.values():
                for path, known in stamps.items():
                    if stamp(path) != known:
                        raise self._damaged(path)

    def unwatch(self) -> None:
        with self._lock:
            self._watched = {}

    def reload(self) -> None:
        """Watch the files that another process has marked."""
        self._watched = {k: v for k, v in self._watched.items() if k.startswith("/")}
        for name in self.names():
            files = (self.get(name) or {}).get(_FILES, {})
            stamps = {self._root / file: (size, time) for file, (size, time, _) in files.items()}
            self._watched[name] = {**stamps, self._path(name): stamp(self._path(name))}

    def is_sound(self, name: str) -> bool:
        """Whether the mark's files match their digests. If so, they are watched from now on."""
        if (fields := read_record(self._path(name))) is None:
            return False
        for file, known in (files := fields[_FILES]).items():
            path = self._root / file
            if not (found := stamp(path)) or sha256(path) != known[2]:
                return False
            if list(found) != known[:2]:
                files[file] = [*found, known[2]]
                write_record(self._path(name), fields)
        paths = (self._path(name), *(self._root / file for file in files))
        self._watched[name] = {path: stamp(path) for path in paths}
        return True

    def sha256_of(self, name: str, path: Path) -> str:
        """The digest that the mark `name` holds for one of its files."""
        self.settle(name)
        files = (self.get(name) or {})[_FILES]
        return str(files[path.relative_to(self._root).as_posix()][2])

    def _write(
        self,
        name: str,
        fields: Mapping[str, Any],
        stamps: dict[Path, Stamp | None],
        digest: Callable[[Path], str] = sha256,
    ) -> None:
        files = {}
        for path, known in stamps.items():
            value = known and digest(path)
            if not known or stamp(path) != known:
                raise self._damaged(path)
            files[path.relative_to(self._root).as_posix()] = [*known, value]
        write_record(self._path(name), {**fields, _FILES: files})
        with self._lock:
            self._watched[name] = {**stamps, self._path(name): stamp(self._path(name))}

    def _path(self, name: str) -> Path:
        return self._folder / f"{name.replace('/', '+')}.json"

    def _damaged(self, path: Path) -> Interrupted:
        return Interrupted(
            f"{path.relative_to(self._root).as_posix()} in the job's work folder was damaged or "
            "deleted while the job ran. Run it again: undamaged work is kept."
        )
