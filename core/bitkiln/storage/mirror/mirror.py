"""A job's local copy of its source, which a worker without network or token can reopen."""

import hashlib
import shutil
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bitkiln.records.errors import Interrupted
from bitkiln.records.tensors import Span
from bitkiln.storage.disk import files_under, find_whole, new_file
from bitkiln.storage.durable import Stamp, read_record, stamp, write_record
from bitkiln.storage.mirror.pieces import Extent, Pieces, merge
from bitkiln.storage.mirror.requests import Progress, plan_requests, run_together, store
from bitkiln.storage.repo import FolderRepo, Repo, read_exactly

if TYPE_CHECKING:
    from bitkiln.storage.hub.repo import HubRepo

_RECORD = "mirror.json"
_STORES = ("fetched", "read", "whole")
# Planning samples a few bytes of some tensors, and does so again when a job resumes.
_NEVER_DROPPED = 1 << 16
_CHUNK = 1 << 23
# Up to this share of a file is downloaded only to check the whole file's hash.
_WORTH_COMPLETING = 0.1


@dataclass(frozen=True)
class _Record:
    name: str
    commit: str
    files: dict[str, int]
    focus: str
    restricted: bool
    folder: str | None
    snapshots: list[str]
    use_cache: bool
    times: dict[str, int]
    """When each file of a local source was last changed."""


class Mirror(Repo):
    """Fetched spans and plain reads are stored apart, so dropping spans keeps the headers."""

    def __init__(self, folder: Path, upstream: Repo, *, use_cache: bool) -> None:
        hub = _as_hub(upstream)
        snapshots = [str(path) for path in hub.snapshots] if hub else []
        record = _Record(
            upstream.name,
            upstream.commit,
            upstream.files,
            upstream.focus,
            upstream.restricted,
            str(upstream.folder) if upstream.folder else None,
            snapshots,
            # The cache would download again what an earlier run has fetched in pieces.
            use_cache and bool(snapshots) and not any((folder / "fetched").glob("*/*")),
            upstream.times if isinstance(upstream, FolderRepo) else {},
        )
        self._open(folder, record, upstream)
        self._tidy(_read_record(folder))
        folder.mkdir(parents=True, exist_ok=True)
        write_record(folder / _RECORD, asdict(record))

    @classmethod
    def reopen(cls, folder: Path) -> "Mirror":
        """Open it without network. It also sees what the original mirror fetches later."""
        if (record := _read_record(folder)) is None:
            raise Interrupted("The record of the job's downloads is damaged. Run it again.")
        mirror = cls.__new__(cls)
        mirror._open(folder, record, None)
        return mirror

    def _open(self, folder: Path, record: _Record, upstream: Repo | None) -> None:
        self.name, self.commit, self.files = record.name, record.commit, record.files
        self.focus, self.restricted = record.focus, record.restricted
        self.folder = Path(record.folder) if record.folder else None
        self._root = folder.absolute()
        self._upstream = upstream
        self._hub = _as_hub(upstream) if upstream else None
        self._use_cache = record.use_cache
        self._wholes = [*map(Path, record.snapshots), self._root / "whole"]
        self._pieces: dict[tuple[str, str], Pieces] = {}
        self._assembling = threading.Lock()
        self._times = record.times
        self._in_use: dict[str, tuple[Path, Stamp | None]] = {}
        self._checked: set[str] = set()

    def check_unchanged(self) -> None:
        """Stop if a file that was read in place has been saved over since."""
        for file in list(self._in_use):
            self._check_unchanged(file)

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        wanted = Extent(start, start + len(buffer))
        if wanted.size == self.files[file]:
            self._check_cached(file)
        if self._read_stored(file, wanted, buffer):
            return
        for _ in range(2):
            # Another process may have added pieces, or be splitting one at this moment.
            self._rescan(file)
            if self._read_stored(file, wanted, buffer):
                return
        self._online(file).read_into(file, start, buffer)
        kept = self._store("read", file)
        for gap in kept.gaps(wanted):
            with kept.adding(gap) as stream:
                stream.write(buffer[gap.start - start : gap.end - start])

    def local_path(self, file: str) -> Path:
        size = self.files[file]
        with self._assembling:
            if self._upstream:
                self.fetch_checked([Span(file, 0, size)], lambda count: None)
            if path := self._use(file):
                return path
            with new_file(path := self._root / "whole" / file) as stream:
                for start in range(0, size, _CHUNK):
                    stream.write(self.read(file, start, _CHUNK))
            self._store("fetched", file).cut([Extent(0, size)])
            self._use(file)
            return path

    def fetch(self, spans: Sequence[Span], progress: Callable[[int], None]) -> None:
        """The increments given to `progress` add up to `missing_bytes`; some may be 0."""
        transfers: list[Callable[[Progress], object]] = []
        for file, gaps in self._missing(spans).items():
            self._online(file)
            if self._use_cache and self._hub:
                transfers.append(partial(self._hub.download, file))
            else:
                one_pass = bool(self._hub and self._hub.ignores_ranges)
                requests = plan_requests(gaps, one_pass=one_pass)
                transfers += [partial(self._transfer, file, request) for request in requests]
        run_together(transfers, progress)

    def fetch_checked(
        self, spans: Sequence[Span], progress: Callable[[int], None], *, complete: bool = True
    ) -> None:
        """Fetch, and compare each complete file with the Hub's hash.

        `complete` also fetches the rest of a file that is nearly complete.
        """
        files, hub = list(_by_file(spans)), self._hub
        run_together([partial(self._check_cached, file) for file in files], progress)
        self.fetch(spans, progress)
        for file in files:
            if not hub or file not in hub.hashes or file in self._checked or self._whole(file):
                continue
            whole = Span(file, 0, self.files[file])
            if self.missing_bytes([whole]) <= complete * _WORTH_COMPLETING * whole.size:
                self._check_pieces(whole, hub.hashes[file], lambda count: progress(0))

    def drop(self, spans: Sequence[Span]) -> None:
        """Delete the downloaded spans. The user's folder and cache are never touched."""
        for file, extents in _by_file(spans).items():
            unwanted = merge(extents)
            self._store("fetched", file).cut(unwanted)
            self._store("read", file).remove_inside(unwanted, _NEVER_DROPPED)
            if unwanted == [Extent(0, self.files[file])]:
                self._in_use.pop(file, None)
                (self._root / "whole" / file).unlink(missing_ok=True)

    def missing_bytes(self, spans: Sequence[Span]) -> int:
        """What `fetch` would download: with `use_cache`, whole files."""
        return sum(gap.size for gaps in self._missing(spans).values() for gap in gaps)

    def copied_bytes(self, spans: Iterable[Span]) -> int:
        """The bytes that the spans take in this folder once they are fetched."""
        copied = (parts for file, parts in _by_file(spans).items() if not self._whole(file))
        return sum(extent.size for parts in copied for extent in merge(parts))

    def _missing(self, spans: Iterable[Span]) -> dict[str, list[Extent]]:
        missing = {}
        for file, extents in _by_file(spans).items():
            if self._whole(file):
                continue
            if self._use_cache:
                missing[file] = [Extent(0, self.files[file])]
                continue
            self._rescan(file)
            fetched, kept = self._store("fetched", file), self._store("read", file)
            gaps, at = [], 0
            for extent in sorted(extents):
                fresh, at = Extent(max(extent.start, at), extent.end), max(extent.end, at)
                gaps += [gap for absent in fetched.gaps(fresh) for gap in kept.gaps(absent)]
            if gaps:
                missing[file] = gaps
        return missing

    def _check_cached(self, file: str, progress: Progress | None = None) -> None:
        if self._hub and self._hub.cached(file) and not self._hub.checked(file):
            self._in_use.pop(file, None)

    def _check_pieces(self, whole: Span, expected: str, progress: Progress) -> None:
        from bitkiln.storage.hub.hashes import matches, mismatch

        for _ in range(2):
            self.fetch([whole], progress)
            if matches(expected, whole.size, _chunks(self, whole)):
                self._checked.add(whole.file)
                return
            for kind in ("fetched", "read"):
                self._store(kind, whole.file).cut([Extent(0, whole.size)])
        raise mismatch(whole.file, self.name)

    def _use(self, file: str) -> Path | None:
        if (path := self._whole(file)) and self._in_use.get(file, (None,))[0] != path:
            listed = (self.files[file], self._times[file]) if file in self._times else stamp(path)
            self._in_use[file] = path, listed
        return path

    def _check_unchanged(self, file: str) -> None:
        path, known = self._in_use.get(file, (None, None))
        if path and stamp(path) != known:
            raise Interrupted(
                f"{file} of {self.name} was changed or removed while the job ran, so the output "
                "could have mixed two models. Run it again once nothing writes to it."
            )

    def _transfer(self, file: str, request: list[Extent], progress: Progress) -> None:
        span = Span(file, request[0].start, request[-1].end - request[0].start)
        chunks = self._hub.stream(span) if self._hub else _chunks(self._online(file), span)
        store(chunks, request, self._store("fetched", file), progress)

    def _read_stored(self, file: str, wanted: Extent, buffer: memoryview) -> bool:
        if path := self._use(file):
            try:
                read_exactly(path, wanted.start, buffer)
            finally:
                self._check_unchanged(file)
            return True
        gaps = self._store("fetched", file).read_into(wanted, wanted.start, buffer)
        kept = self._store("read", file)
        return not any(kept.read_into(gap, wanted.start, buffer) for gap in gaps)

    def _whole(self, file: str) -> Path | None:
        if self.folder:
            return self.folder / file
        return find_whole(self._wholes, file, self.files[file])

    def _store(self, kind: str, file: str) -> Pieces:
        name = hashlib.sha256(file.encode()).hexdigest()[:24]
        if (pieces := self._pieces.get((kind, name))) is None:
            pieces = self._pieces.setdefault((kind, name), Pieces(self._root / kind / name))
        return pieces

    def _tidy(self, old: _Record | None) -> None:
        """Delete another source's bytes, and what is unfinished or damaged."""
        if not old or (old.name, old.commit) != (self.name, self.commit):
            for kind in _STORES:
                if (self._root / kind).exists():
                    shutil.rmtree(self._root / kind)
        for kind in ("fetched", "read"):
            for folder in (self._root / kind).glob("*"):
                self._pieces.setdefault((kind, folder.name), Pieces(folder)).tidy()
        for file in files_under(self._root / "whole"):
            from bitkiln.storage.hub.hashes import file_matches

            path, expected = self._root / "whole" / file, self._hub and self._hub.hashes.get(file)
            if not (expected and file_matches(expected, path)):
                path.unlink()

    def _rescan(self, file: str) -> None:
        self._store("fetched", file).rescan()
        self._store("read", file).rescan()

    def _online(self, file: str) -> Repo:
        if self._upstream is None:
            raise Interrupted(
                f"A part of {file} is needed that is damaged or was not downloaded. Run it again."
            )
        return self._upstream


def bytes_to_fetch(repo: Repo, spans: Sequence[Span]) -> int:
    """How many of the spans' bytes are not on this machine yet."""
    if isinstance(repo, Mirror):
        return repo.missing_bytes(spans)
    if repo.folder:
        return 0
    hub = _as_hub(repo)
    absent = (parts for file, parts in _by_file(spans).items() if not (hub and hub.cached(file)))
    return sum(extent.size for parts in absent for extent in merge(parts))


def _as_hub(repo: Repo) -> "HubRepo | None":
    if repo.folder:
        return None
    from bitkiln.storage.hub.repo import HubRepo

    return repo if isinstance(repo, HubRepo) else None


def _by_file(spans: Iterable[Span]) -> dict[str, list[Extent]]:
    extents: dict[str, list[Extent]] = {}
    for span in spans:
        extents.setdefault(span.file, []).append(Extent(span.start, span.start + span.size))
    return extents


def _chunks(repo: Repo, span: Span) -> Generator[bytes, None, None]:
    for offset in range(0, span.size, _CHUNK):
        buffer = bytearray(min(_CHUNK, span.size - offset))
        repo.read_into(span.file, span.start + offset, memoryview(buffer))
        yield bytes(buffer)


def _read_record(folder: Path) -> _Record | None:
    try:
        return _Record(**read_record(folder / _RECORD) or {})
    except TypeError:
        return None
