"""Filesystem helpers for work folders and output folders."""

import errno
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

from bitkiln.records.errors import Interrupted

PARTIAL = ".partial"


@contextmanager
def full_disk_interrupts() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise Interrupted(
            "The disk is full. Free some space and run it again: finished work is kept."
        ) from None


def nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def is_writable(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)


def is_inner_name(name: str) -> bool:
    """Whether an untrusted relative path stays inside the folder that it is joined to."""
    path = PurePosixPath(name)
    outside = path.is_absolute() or ".." in path.parts or PureWindowsPath(name).drive
    return bool(path.parts) and str(path) == name and not outside and not {"\\", "\0"} & set(name)


def files_under(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def find_whole(folders: Iterable[Path], file: str, size: int) -> Path | None:
    """The file in the first of `folders` that has it at its full size."""
    for folder in folders:
        with suppress(OSError):
            if (path := folder / file).stat().st_size == size:
                return path
    return None


def link_or_move(old: Path, new: Path) -> None:
    """Hard-link the file, or move it where links are unsupported. Neither copies it."""
    try:
        os.link(old, new)
    except OSError:
        old.replace(new)


@contextmanager
def replacing(path: Path, stem: str = "") -> Iterator[BinaryIO]:
    """A file that gets its name only when it is complete. Until then it goes by `stem`."""
    partial = path.with_name((stem or path.name) + PARTIAL)
    try:
        with partial.open("wb") as stream:
            yield stream
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Like `replacing`, for a file that two processes may write at once. Makes its folder."""
    with full_disk_interrupts():
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, uuid.uuid4().hex) as stream:
            yield stream
