"""Getting files onto the disk, and telling later whether they are still what was written."""

import hashlib
import json
import os
import threading
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitkiln.storage.disk import PARTIAL, full_disk_interrupts
from bitkiln.storage.text_files import write_json

Stamp = tuple[int, int]
"""A file's size and the time of its last change."""

CHECKSUM = "_checksum"
_PAGE, _READ, _SPAN = 4096, 1 << 20, 1 << 25
_SYNC_EVERY_SECONDS = 0.1


def stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(path: Path) -> str:
    """A check against accidents: the CRC of each page's sum, five times as fast as a plain CRC."""
    value, size = 0, path.stat().st_size
    with ThreadPoolExecutor(2) as pool:
        for sums in pool.map(partial(_page_sums, path), range(0, size, _SPAN)):
            value = zlib.crc32(sums, value)
    return f"{zlib.crc32(str(size).encode(), value):08x}"


def _page_sums(path: Path, start: int) -> bytes:
    buffer, sums = np.empty(_READ, np.uint8), bytearray()
    with path.open("rb") as stream:
        stream.seek(start)
        while stream.tell() < start + _SPAN and (count := stream.readinto(buffer.data)):
            end = count + -count % _PAGE
            buffer[count:end] = 0
            sums += buffer[:end].view("<u4").reshape(-1, _PAGE // 4).sum(1, dtype=np.uint64).data
    return bytes(sums)


def sync(path: Path) -> None:
    # Some network drives cannot, and a digest finds what they lose.
    with suppress(OSError), full_disk_interrupts(), path.open("rb+") as stream:
        os.fsync(stream.fileno())


@contextmanager
def synced_while_written(path: Path) -> Iterator[None]:
    """Follow the writer of a large file on another thread, which no one waits for."""
    over = threading.Event()

    def follow() -> None:
        while not over.wait(_SYNC_EVERY_SECONDS):
            sync(path.with_name(path.name + PARTIAL))
        sync(path)

    # Windows renames no file that is open.
    if os.name != "nt":
        threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def write_record(path: Path, fields: Mapping[str, Any]) -> None:
    write_json(path, {**fields, CHECKSUM: _checksum(fields)})
    sync(path)


def read_record(path: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    fields = read_unchecked(path)
    return fields if fields.pop(CHECKSUM, None) == _checksum(fields) else None


def read_unchecked(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _checksum(fields: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields).encode())
