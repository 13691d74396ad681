"""A job's private view of its source, which a worker without network or token can reopen."""

import hashlib
import json
import shutil
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import Span
from bitkiln.storage.disk import PARTIAL, find_whole, new_file
from bitkiln.storage.mirror.pieces import Extent, Pieces, merge
from bitkiln.storage.mirror.requests import Progress, plan_requests, run_together, store
from bitkiln.storage.repo import Repo, read_exactly

if TYPE_CHECKING:
    from bitkiln.storage.hub.repo import HubRepo

_RECORD = "mirror.json"
_STORES = ("fetched", "read", "whole")
# Planning samples a few bytes of some tensors, and does so again when a job resumes.
_NEVER_DROPPED = 1 << 16
_CHUNK = 1 << 23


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


class Mirror(Repo):
    """Fetched spans and plain reads are stored apart, so that dropping spans spares headers."""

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
        )
        _tidy(folder, record)
        with new_file(folder / _RECORD) as stream:
            stream.write(json.dumps(asdict(record)).encode())
        self._open(folder, record, upstream)

    @classmethod
    def reopen(cls, folder: Path) -> "Mirror":
        """Also sees what the mirror that has the upstream fetches later."""
        if (record := _read_record(folder)) is None:
            raise BitkilnError("The job's downloads are gone. Run it again.")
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

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        wanted = Extent(start, start + len(buffer))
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
            if not self._whole(file) and self._upstream:
                self.fetch([Span(file, 0, size)], lambda count: None)
            if path := self._whole(file):
                return path
            with new_file(path := self._root / "whole" / file) as stream:
                for start in range(0, size, _CHUNK):
                    stream.write(self.read(file, start, _CHUNK))
            self._store("fetched", file).cut([Extent(0, size)])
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

    def drop(self, spans: Sequence[Span]) -> None:
        """Never touches the user's folder or cache."""
        for file, extents in _by_file(spans).items():
            unwanted = merge(extents)
            self._store("fetched", file).cut(unwanted)
            self._store("read", file).remove_inside(unwanted, _NEVER_DROPPED)
            if unwanted == [Extent(0, self.files[file])]:
                (self._root / "whole" / file).unlink(missing_ok=True)

    def missing_bytes(self, spans: Sequence[Span]) -> int:
        """What `fetch` would download: with `use_cache`, whole files."""
        return sum(gap.size for gaps in self._missing(spans).values() for gap in gaps)

    def copied_bytes(self, spans: Iterable[Span]) -> int:
        """The room that the spans take in this folder once they are fetched."""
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

    def _transfer(self, file: str, request: list[Extent], progress: Progress) -> None:
        span = Span(file, request[0].start, request[-1].end - request[0].start)
        chunks = self._hub.stream(span) if self._hub else _chunks(self._online(file), span)
        store(chunks, request, self._store("fetched", file), progress)

    def _read_stored(self, file: str, wanted: Extent, buffer: memoryview) -> bool:
        if path := self._whole(file):
            read_exactly(path, wanted.start, buffer)
            return True
        gaps = self._store("fetched", file).read_into(wanted, wanted.start, buffer)
        kept = self._store("read", file)
        return not any(kept.read_into(gap, wanted.start, buffer) for gap in gaps)

    def _whole(self, file: str) -> Path | None:
        if self.folder:
            return self.folder / file
        return find_whole(self._wholes, file, self.files[file])

    def _store(self, kind: str, file: str) -> Pieces:
        if (pieces := self._pieces.get((kind, file))) is None:
            folder = self._root / kind / hashlib.sha256(file.encode()).hexdigest()[:24]
            pieces = self._pieces.setdefault((kind, file), Pieces(folder))
        return pieces

    def _rescan(self, file: str) -> None:
        self._store("fetched", file).rescan()
        self._store("read", file).rescan()

    def _online(self, file: str) -> Repo:
        if self._upstream is None:
            raise BitkilnError(f"A part of {file} that was not downloaded is needed. Run it again.")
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
        return _Record(**json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _tidy(folder: Path, record: _Record) -> None:
    """Clear away another source's bytes, or what a killed download left unfinished."""
    old = _read_record(folder)
    same = old is not None and (old.name, old.commit) == (record.name, record.commit)
    for kind in _STORES:
        if same:
            for path in (folder / kind).rglob(f"*{PARTIAL}"):
                path.unlink(missing_ok=True)
        elif (folder / kind).exists():
            shutil.rmtree(folder / kind)
