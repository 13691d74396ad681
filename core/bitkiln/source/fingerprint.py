"""Telling, without reading weights, whether two jobs had the same source."""

import hashlib
from pathlib import Path

from bitkiln.source.open import Repos
from bitkiln.storage.repo import Repo


def fingerprint(repos: Repos, out: Path | None) -> str:
    """Cards do not count, nor does an output that lies inside the source's folder."""
    states = [
        (repo.focus, [(name, repo.version_of(name)) for name in _files(repo, out)])
        for repo in repos.all
    ]
    return hashlib.sha256(ascii(states).encode()).hexdigest()[:40]


def _files(repo: Repo, out: Path | None) -> list[str]:
    names = (name for name in repo.files if not (name.startswith(".") or name.endswith(".md")))
    if not (repo.folder and out and out.resolve().is_relative_to(repo.folder.resolve())):
        return sorted(names)
    folder, inner = repo.folder.resolve(), out.resolve()
    return sorted(name for name in names if not (folder / name).is_relative_to(inner))
