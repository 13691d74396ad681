"""Getting files onto the disk, and telling later whether they are still what was written."""

import hashlib
import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bitkiln.storage.disk import PARTIAL, full_disk_interrupts
from bitkiln.storage.text_files import write_json

Stamp = tuple[int, int]
"""A file's size and the time of its last change."""

_CHECKSUM = "_checksum"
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


def sync(path: Path) -> None:
    # Some network drives refuse fsync. A digest then catches any lost write.
    with suppress(OSError), full_disk_interrupts(), path.open("rb+") as stream:
        os.fsync(stream.fileno())


@contextmanager
def synced_while_written(path: Path) -> Iterator[None]:
    """Flush a large file in the background as it grows. Nothing waits for the last flush."""
    over = threading.Event()

    def follow() -> None:
        while not over.wait(_SYNC_EVERY_SECONDS):
            sync(path.with_name(path.name + PARTIAL))
        sync(path)

    # Windows cannot rename an open file.
    if os.name != "nt":
        threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def write_record(path: Path, fields: Mapping[str, Any]) -> None:
    write_json(path, {**fields, _CHECKSUM: _checksum(fields)})
    sync(path)


def read_record(path: Path) -> dict[str, Any] | None:
    """The fields that `write_record` wrote, or None if the file is missing or damaged."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    sound = isinstance(fields, dict) and fields.pop(_CHECKSUM, None) == _checksum(fields)
    return fields if sound else None


def _checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
