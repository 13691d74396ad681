"""Parts of one remote file, each stored under its byte range and its digest.

A piece never changes once it is named, so the names are the whole state. A killed process leaves
it consistent, and other processes may read while one adds and removes pieces.
"""

import os
import re
import threading
import uuid
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, NamedTuple

from bitkiln.storage.disk import PARTIAL, full_disk_interrupts
from bitkiln.storage.durable import Stamp, sha256, stamp, sync

_NAME = re.compile(r"(\d+)-(\d+)-[0-9a-f]+")


class Extent(NamedTuple):
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def merge(extents: Iterable[Extent]) -> list[Extent]:
    merged: list[Extent] = []
    for extent in sorted(extents):
        if merged and extent.start <= merged[-1].end:
            merged[-1] = Extent(merged[-1].start, max(merged[-1].end, extent.end))
        elif extent.size:
            merged.append(extent)
    return merged


def overlapping(extents: list[Extent], wanted: Extent) -> Iterator[Extent]:
    """`extents` is sorted, and none of them lies inside another."""
    index = bisect_right(extents, wanted.start, key=lambda extent: extent.end)
    while index < len(extents) and extents[index].start < wanted.end:
        yield extents[index]
        index += 1


def subtract(wanted: Extent, extents: list[Extent]) -> list[Extent]:
    gaps, at = [], wanted.start
    for extent in overlapping(extents, wanted):
        if extent.start > at:
            gaps.append(Extent(at, extent.start))
        at = extent.end
    return [*gaps, Extent(at, wanted.end)] if at < wanted.end else gaps


class Pieces:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._extents: list[Extent] = []
        self._names: dict[Extent, str] = {}
        self._sound: dict[Path, Stamp | None] = {}
        self._lock = threading.RLock()
        self.rescan()

    def rescan(self) -> None:
        """Pick up what other processes have added and removed."""
        with self._lock:
            self._names, self._extents = {}, []
            with suppress(FileNotFoundError), os.scandir(self._folder) as entries:
                found = filter(None, (_NAME.fullmatch(entry.name) for entry in entries))
                self._names = {Extent(int(name[1]), int(name[2])): name[0] for name in found}
            for extent in sorted(self._names, key=lambda extent: (extent.start, -extent.end)):
                if not self._extents or extent.end > self._extents[-1].end:
                    self._extents.append(extent)

    def tidy(self) -> None:
        """Remove damaged and unfinished pieces. No other process may be adding any."""
        for path in self._folder.glob("*"):
            if not (_NAME.fullmatch(path.name) and self._is_sound(path)):
                path.unlink()
        self.rescan()

    def gaps(self, wanted: Extent) -> list[Extent]:
        with self._lock:
            return subtract(wanted, self._extents)

    def read_into(self, wanted: Extent, start: int, buffer: memoryview) -> list[Extent]:
        """Copy what is stored of `wanted` to a buffer that begins at `start`. Returns the gaps."""
        with self._lock:
            pieces = list(overlapping(self._extents, wanted))
        served = []
        for piece in pieces:
            first, last = max(piece.start, wanted.start), min(piece.end, wanted.end)
            with suppress(FileNotFoundError), self._open(piece) as stream:
                stream.seek(first - piece.start)
                stream.readinto(buffer[first - start : last - start])
                served.append(piece)
        return subtract(wanted, served)

    @contextmanager
    def adding(self, piece: Extent) -> Iterator[BinaryIO]:
        with self._new(piece) as stream:
            yield stream
        with self._lock:
            if any(overlapping(self._extents, piece)):
                self.rescan()
            else:
                insort(self._extents, piece)

    def cut(self, unwanted: list[Extent]) -> None:
        """Remove exactly these merged extents. A piece's other bytes become pieces of their own."""
        with self._lock:
            gone = any(not self._path(piece).exists() for piece in self._touched(unwanted))
            if gone or any(self.gaps(extent) for extent in unwanted):
                self.rescan()
            for piece in self._touched(unwanted):
                rest = subtract(piece, unwanted)
                with suppress(FileNotFoundError):
                    for part in rest:
                        with self._open(piece) as old, self._new(part) as new:
                            old.seek(part.start - piece.start)
                            new.write(old.read(part.size))
                self._remove(piece)
                for part in rest:
                    if any(overlapping(self._extents, part)) or not self._path(part).exists():
                        self.rescan()
                        break
                    insort(self._extents, part)

    def remove_inside(self, unwanted: list[Extent], larger_than: int) -> None:
        with self._lock:
            for piece in self._touched(unwanted):
                if piece.size > larger_than and not subtract(piece, unwanted):
                    self._remove(piece)

    @contextmanager
    def _new(self, piece: Extent) -> Iterator[BinaryIO]:
        partial = self._folder / (uuid.uuid4().hex + PARTIAL)
        try:
            with full_disk_interrupts():
                self._folder.mkdir(parents=True, exist_ok=True)
                with partial.open("wb") as stream:
                    yield stream
                sync(partial)
                path = self._folder / f"{piece.start}-{piece.end}-{sha256(partial)}"
                self._sound[path] = stamp(partial)
                with self._lock:
                    self._names[piece] = partial.replace(path).name
        finally:
            partial.unlink(missing_ok=True)

    def _open(self, piece: Extent) -> BufferedReader:
        """A damaged piece is removed first, so opening it raises FileNotFoundError."""
        if not self._is_sound(path := self._path(piece)):
            self._remove(piece)
        return path.open("rb")

    def _is_sound(self, path: Path) -> bool:
        if (now := stamp(path)) and now != self._sound.get(path):
            if not path.name.endswith(sha256(path)):
                return False
            self._sound[path] = now
        return True

    def _touched(self, extents: list[Extent]) -> list[Extent]:
        return sorted({piece for e in extents for piece in overlapping(self._extents, e)})

    def _remove(self, piece: Extent) -> None:
        with self._lock:
            self._path(piece).unlink(missing_ok=True)
            index = bisect_right(self._extents, piece) - 1
            if index >= 0 and self._extents[index] == piece:
                del self._extents[index]

    def _path(self, piece: Extent) -> Path:
        with self._lock:
            return self._folder / self._names.get(piece, "absent")
