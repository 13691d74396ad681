"""A job's locked work folder. It is kept after an interruption and deleted otherwise."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.limits import GB, limits
from bitkiln.records.version import WORK_VERSION
from bitkiln.storage.disk import full_disk_interrupts, is_writable, nearest_existing
from bitkiln.storage.durable import write_record

_RECORD = "claim.json"
_OURS = re.compile(r"\.?bitkiln-[0-9a-f]{32}")
_SPACE_DISK_GB = 50
# Measuring kept work takes each lock for a moment, which must not turn a starting job away.
_LOCK_WAIT_SECONDS = 0.5


@dataclass(frozen=True)
class Claim:
    path: Path
    resumed: bool
    notice: str | None


def work_root() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("BITKILN_WORK_DIR", "").strip() or f"{cache}/bitkiln/work"
    root = Path(chosen).expanduser().absolute()
    # An existing folder keeps its mode: it may be /tmp. The job folders inside are private too.
    with suppress(OSError), full_disk_interrupts():
        root.mkdir(0o700, parents=True, exist_ok=True)
    if not is_writable(root):
        raise BitkilnError(
            f"The work folder {root} cannot be written to. Set BITKILN_WORK_DIR to another."
        )
    return root


@contextmanager
def claim(identity: str, settings: Mapping[str, str], near: Path | None = None) -> Iterator[Claim]:
    """Lock the job's folder. An earlier run's work stays in it if its settings were the same."""
    path, owner = place_of(identity, near), os.getpid()
    with full_disk_interrupts(), _locked(path, _LOCK_WAIT_SECONDS) as held:
        if not held:
            raise BitkilnError(
                "The same job is already running. Wait for it to finish, or cancel it first."
            )
        keep = True
        try:
            yield _prepare(path, dict(settings))
            keep = False
        except BitkilnError as error:
            keep = isinstance(error, Interrupted)
            raise
        finally:
            if not keep and os.getpid() == owner:
                _remove(path)
            # A kept folder's age counts from now. For a removed one, this fails and does nothing.
            with suppress(OSError):
                os.utime(path)
                _limit_kept_work(newest=path)


def discard(path: Path) -> bool:
    """Remove a work folder unless a job holds it. Returns whether it is gone."""
    if not _OURS.fullmatch(path.name) or path.is_symlink() or not path.parent.is_dir():
        return False
    with _locked(path) as held:
        if held:
            _remove(path)
        return held


def sweep(max_age_seconds: float) -> None:
    """Remove the folders that no job has used for that long, then apply the limit on kept work."""
    root = work_root()
    for name in {path.name.removesuffix(".lock") for path in root.iterdir()}:
        with suppress(OSError):
            if _OURS.fullmatch(name) and time.time() - _last_use(root / name) >= max_age_seconds:
                discard(root / name)
    _limit_kept_work()


def kept_bytes() -> int:
    """The size of all paused and interrupted jobs, which `make_room` can free."""
    return sum(_kept_work().values())


def make_room(needed: int, own: Path | None = None) -> None:
    """Delete kept work, oldest first, until the running job in `own` can grow to `needed` bytes."""
    root = _shared_root()
    used = sum(bytes_in(path) for path in root.iterdir() if _OURS.fullmatch(path.name))
    growth = max(0, needed - (bytes_in(own) if own else 0))
    _evict(_kept_work(), used + growth - disk_budget(root, used))


def _limit_kept_work(newest: Path | None = None) -> None:
    """The newest folder is spared: its user has just been told that the work is kept."""
    kept = _kept_work() | ({newest: bytes_in(newest)} if newest else {})
    total = sum(kept.values())
    limit = limits().max_kept_work_gb * GB or disk_budget(held=total) / 2
    _evict(dict(list(kept.items())[:-1]), total - limit)


def _evict(folders: Mapping[Path, int], excess: float) -> None:
    for path, size in folders.items():
        if excess > 0 and discard(path):
            excess -= size


def _kept_work() -> dict[Path, int]:
    """The sizes of the job folders that no running job holds, oldest first."""
    found = []
    for record in _shared_root().glob(f"*/{_RECORD}"):
        if _OURS.fullmatch((path := record.parent).name):
            with suppress(OSError):
                with _locked(path) as idle:
                    pass
                if idle:
                    found.append((_last_use(path), path))
    return {path: bytes_in(path) for _, path in sorted(found)}


def _shared_root() -> Path:
    """The app gives a comparison a root of its own, inside the one that jobs share."""
    root = work_root()
    return root.parent if _OURS.fullmatch(root.name) else root


def held_bytes(identity: str, near: Path | None = None) -> int:
    """What an earlier run of the job has left on the disk."""
    return bytes_in(place_of(identity, near))


def bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.lstat().st_size
    return total


def disk_budget(path: Path | None = None, held: int = 0) -> int:
    """The bytes that a job may use on the disk of `path`, including the `held` that it has."""
    free = shutil.disk_usage(nearest_existing(path or work_root())).free + held
    budget = free - min(free // 10, 2 * GB)
    # A Space sees its host's free space, but is evicted at a much lower limit.
    cap = limits().max_disk_gb or (_SPACE_DISK_GB if os.environ.get("SPACE_ID") else 0)
    return min(budget, round(cap * GB)) if cap else budget


def place_of(identity: str, near: Path | None) -> Path:
    """Where the job's folder is, or would be."""
    name = "bitkiln-" + hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:32]
    root = work_root()
    if near is not None and not (root / name).exists():
        # On the output's own filesystem, publishing is a rename and needs no second copy.
        near = near.expanduser().resolve()
        parent = nearest_existing(near.parent)
        device = nearest_existing(near).stat().st_dev
        if device != root.stat().st_dev and device == parent.stat().st_dev and is_writable(parent):
            return parent / f".{name}"
    return root / name


def _lock_file(path: Path) -> Path:
    return path.with_name(path.name + ".lock")


@contextmanager
def _locked(path: Path, wait: float = 0) -> Iterator[bool]:
    lock, owner = FileLock(_lock_file(path), mode=0o600, thread_local=False), os.getpid()
    with suppress(Timeout):
        lock.acquire(timeout=wait)
    if not lock.is_locked:
        yield False
        return
    try:
        yield True
    finally:
        if os.getpid() == owner:
            # Unlink before releasing, or it might remove the next owner's lock.
            with suppress(OSError):
                _lock_file(path).unlink()
            lock.release()


def _prepare(path: Path, settings: dict[str, str]) -> Claim:
    damaged = "Starting afresh: the interrupted run's record of its settings is damaged."
    notice = damaged if (path / _RECORD).exists() else None
    with suppress(OSError, ValueError, LookupError, TypeError):
        old = json.loads((path / _RECORD).read_bytes())
        if old["version"] != WORK_VERSION:
            notice = "Starting afresh: another version of bitkiln began this job."
        elif changes := _changes(dict(old["settings"]), settings):
            notice = f"Starting afresh, because the interrupted run differs: {changes}."
        else:
            return Claim(path, True, "Resuming an interrupted run of this job.")
    _remove(path)
    path.mkdir(0o700)
    write_record(path / _RECORD, {"version": WORK_VERSION, "settings": settings})
    return Claim(path, False, notice)


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    return "; ".join(
        f"{name} was {old.get(name) or 'not set'} and is now {new.get(name) or 'not set'}"
        for name in {**new, **old}
        if old.get(name) != new.get(name)
    )


def _remove(path: Path) -> None:
    # The record goes first, so that a half-removed folder is never resumed.
    (path / _RECORD).unlink(missing_ok=True)
    shutil.rmtree(path, ignore_errors=True)


def _last_use(path: Path) -> float:
    places = (path, _lock_file(path), *path.rglob("*"))
    return max((place.lstat().st_mtime for place in places if place.exists()), default=0.0)
