"""Telling whether two jobs had the same source, by its weights, config and tokenizer."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from bitkiln.formats.reading.source import Source
from bitkiln.records.results.report import Report
from bitkiln.records.types import GGUF
from bitkiln.records.version import REPORT_FILE
from bitkiln.source.repos import Repos
from bitkiln.storage.digests import file_identity, file_sha256
from bitkiln.storage.repo import FolderRepo, Repo

_SETTINGS = re.compile(
    r"((generation|adapter|tokenizer)_)?config\.json|(tokenizer|tekken|vocab)\.(json|model|txt)"
    r"|(special_tokens_map|added_tokens)\.json|merges\.txt|chat_template\.(jinja|json)"
)
_SHA256_DIGITS, _CHUNK = 64, 1 << 24


class Fingerprint:
    """A local source's weights are read whole for it, once it is needed. The Hub lists digests."""

    def __init__(self, repos: Repos, source: Source, out: Path | None) -> None:
        self._repos, self._source, self._out = repos, source, out

    @cached_property
    def value(self) -> str:
        """Names and times play no part, so a copy or a download is the same source."""
        checkpoint, adapter = self._source.checkpoint, self._source.adapter
        stored = checkpoint.stored
        weights = {span.file for key in stored.infos for span in stored.spans(key)}
        files = [(checkpoint.repo, name) for name in weights]
        if checkpoint.format != GGUF:
            files += _settings(checkpoint.repo, checkpoint.prefix)
        if repo := self._repos.adapter:
            files += [(repo, name) for name in {span.file for span in self._source.adapter_spans}]
        if adapter:
            files += _settings(adapter.repo, adapter.prefix)
        with ThreadPoolExecutor(4) as pool:
            digests = sorted(pool.map(lambda file: _sha256(*file), files))
        return hashlib.sha256("".join(digests).encode()).hexdigest()

    def matches(self, report: Report) -> bool:
        if report.manifest is None and len(report.fingerprint or "") < _SHA256_DIGITS:
            return report.fingerprint in self._by_times
        return report.fingerprint == self.value

    @cached_property
    def _by_times(self) -> set[str]:
        """What reports from before manifests hold: a digest of all files' sizes and times.

        It is tried without the files that were added after the report, too.
        """
        report = self._out and file_identity(self._out / REPORT_FILE)
        found = set()
        for until in {None, report.modified if report else None}:
            states = [(repo.focus, self._versions(repo, until)) for repo in self._repos.all]
            found.add(hashlib.sha256(ascii(states).encode()).hexdigest()[:40])
        return found

    def _versions(self, repo: Repo, until: int | None) -> list[tuple[str, str]]:
        names = list(repo.files)
        if repo.folder:
            folder, out = repo.folder.resolve(), self._out and self._out.resolve()
            deep, inside = not repo.focus, out and out.is_relative_to(folder)
            repo = whole = FolderRepo(folder)
            names = [
                name
                for name, time in whole.times.items()
                if (deep or "/" not in name)
                and not (out and inside and (folder / name).is_relative_to(out))
                and time <= (until or time)
            ]
        counted = (name for name in names if not (name.startswith(".") or name.endswith(".md")))
        return [(name, repo.version_of(name)) for name in sorted(counted)]


def _settings(repo: Repo, prefix: str) -> list[tuple[Repo, str]]:
    inside = (name for name in repo.files if name.startswith(prefix))
    return [(repo, name) for name in inside if _SETTINGS.fullmatch(name.removeprefix(prefix))]


def _sha256(repo: Repo, name: str) -> str:
    if repo.folder:
        return file_sha256(repo.folder / name)
    if len(listed := repo.version_of(name)) == _SHA256_DIGITS:
        return listed
    digest = hashlib.sha256()
    for start in range(0, repo.files[name], _CHUNK):
        digest.update(repo.read(name, start, _CHUNK))
    return digest.hexdigest()
