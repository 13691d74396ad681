"""Parts of one remote file, each a file on disk named for the bytes that it holds.

A piece never changes once it has its name, so the names are the whole state: a killed process
leaves nothing half true, and other processes may read while one adds and removes.
"""

import os
import threading
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from bitkiln.storage.disk import new_file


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
        self._lock = threading.RLock()
        self.rescan()

    def rescan(self) -> None:
        """Take in what other processes have added and removed."""
        with self._lock:
            found, self._extents = [], []
            with suppress(FileNotFoundError), os.scandir(self._folder) as entries:
                names = (entry.name.partition("-") for entry in entries)
                found = [Extent(int(start), int(end)) for start, _, end in names if end.isdecimal()]
            for extent in sorted(found, key=lambda extent: (extent.start, -extent.end)):
                if not self._extents or extent.end > self._extents[-1].end:
                    self._extents.append(extent)

    def gaps(self, wanted: Extent) -> list[Extent]:
        with self._lock:
            return subtract(wanted, self._extents)

    def read_into(self, wanted: Extent, start: int, buffer: memoryview) -> list[Extent]:
        """Copy what is here of `wanted` into a buffer that begins at `start`; returns the rest."""
        with self._lock:
            pieces = list(overlapping(self._extents, wanted))
        served = []
        for piece in pieces:
            first, last = max(piece.start, wanted.start), min(piece.end, wanted.end)
            with suppress(FileNotFoundError), self._path(piece).open("rb") as stream:
                # A power cut can leave a file shorter than its name says.
                if os.fstat(stream.fileno()).st_size != piece.size:
                    self._remove(piece)
                    continue
                stream.seek(first - piece.start)
                stream.readinto(buffer[first - start : last - start])
                served.append(piece)
        return subtract(wanted, served)

    @contextmanager
    def adding(self, piece: Extent) -> Iterator[BinaryIO]:
        with new_file(self._path(piece)) as stream:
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
                        with self._path(piece).open("rb") as old, new_file(self._path(part)) as new:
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

    def _touched(self, extents: list[Extent]) -> list[Extent]:
        return sorted({piece for e in extents for piece in overlapping(self._extents, e)})

    def _remove(self, piece: Extent) -> None:
        with self._lock:
            self._path(piece).unlink(missing_ok=True)
            index = bisect_right(self._extents, piece) - 1
            if index >= 0 and self._extents[index] == piece:
                del self._extents[index]

    def _path(self, piece: Extent) -> Path:
        return self._folder / f"{piece.start}-{piece.end}"
