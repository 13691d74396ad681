"""The SHA-256 of a user's file, computed once for as long as the file stays the same."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from bitkiln.storage.durable import sha256


class Identity(NamedTuple):
    """Unlike size and time alone, it cannot be restored after an edit or shared by two files."""

    size: int
    modified: int
    changed: int
    inode: int


def file_identity(path: Path, *, follow: bool = True) -> Identity | None:
    """None if there is no such file."""
    with suppress(OSError):
        found = path.stat(follow_symlinks=follow)
        return Identity(found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)
    return None


def file_sha256(path: Path) -> str:
    return _sha256(path, file_identity(path))


@lru_cache(4096)
def _sha256(path: Path, identity: Identity | None) -> str:
    return sha256(path)
