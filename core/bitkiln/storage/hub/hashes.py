"""Comparing a download with the hash that the Hub lists for it."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import RepoFile

from bitkiln.records.errors import Interrupted

_SHA256_DIGITS = 64
_CHUNK = 1 << 20


def listed_hash(file: RepoFile) -> str | None:
    """SHA-256 for a large file, and git's blob id for a small one."""
    found = file.lfs.sha256 if file.lfs else file.blob_id
    return found if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", found or "") else None


def matches(expected: str, size: int, chunks: Iterable[bytes | memoryview]) -> bool:
    large = len(expected) == _SHA256_DIGITS
    hasher = hashlib.sha256() if large else hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest() == expected


def git_blob_id(data: bytes, digits: int) -> str:
    """A repo's ids are SHA-1 or SHA-256, which their length tells apart."""
    algorithm = "sha256" if digits == _SHA256_DIGITS else "sha1"
    return hashlib.new(
        algorithm, b"blob %d\0" % len(data) + data, usedforsecurity=False
    ).hexdigest()


def file_matches(expected: str, path: Path, notes: Path | None = None) -> bool:
    """Matches are recorded in the folder `notes`, so an unchanged file is hashed only once."""
    status = path.stat()
    state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
    with suppress(OSError):
        if notes and (notes / expected).read_bytes() == state:
            return True
    sound = matches(expected, status.st_size, _chunks(path))
    with suppress(OSError):
        if notes and sound and status.st_size > _CHUNK:
            notes.mkdir(exist_ok=True)
            (notes / expected).write_bytes(state)
    return sound


def mismatch(file: str, repo: str) -> Interrupted:
    return Interrupted(
        f"{file} from {repo} was downloaded twice, and neither copy has the hash that the Hub "
        "lists. Both were deleted. Check any proxy or mirror on the way, and run it again."
    )


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while chunk := stream.read(_CHUNK):
            yield chunk
