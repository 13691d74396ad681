"""Each browser's recent jobs. The server alone knows their state, and a page only shows it."""

import re
import time
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from bitkiln.records.limits import limits
from bitkiln_ui.jobs.job import Job

_KEY = re.compile(r"[0-9a-f]{32}")
_KEPT_EACH = 12
_KEPT_IN_ALL = 1000


@dataclass
class Visit:
    """One press of a tab's button."""

    number: int
    tab: str
    title: str
    values: dict[Any, Any]
    """The form as it was, by control, without its token."""
    asked: Job

    @property
    def job(self) -> Job:
        return self.asked.real

    @property
    def refused(self) -> bool:
        return bool(self.job.outcome) and not self.job.admitted


@dataclass
class Visits:
    """A browser is known by a random key that it made, and that nobody else is told."""

    _by_key: dict[str, list[Visit]] = field(default_factory=dict)

    @staticmethod
    def accepts(key: object) -> TypeGuard[str]:
        return isinstance(key, str) and bool(_KEY.fullmatch(key))

    def of(self, key: object, tab: str | None = None) -> list[Visit]:
        """The newest first."""
        own = self._by_key.get(key, []) if self.accepts(key) else []
        return [visit for visit in own if tab in (None, visit.tab) and not _is_old(visit)]

    def latest(self, key: object, tab: str) -> Visit | None:
        return next(iter(self.of(key, tab)), None)

    def result(self, key: object, tab: str) -> Visit | None:
        """The last job that got past its checks, if it succeeded."""
        last = next((visit for visit in self.of(key, tab) if visit.job.admitted), None)
        return last if last and last.job.outcome and not last.job.outcome.error else None

    def add(self, key: str, tab: str, title: str, values: dict[Any, Any], job: Job) -> None:
        earlier = [visit for visit in self.of(key) if not (visit.refused and visit.tab == tab)]
        kept = [v for n, v in enumerate(earlier, 1) if n < _KEPT_EACH or not v.job.outcome]
        self._by_key.pop(key, None)
        self._by_key[key] = [Visit(time.time_ns() // 1000, tab, title, values, job), *kept]
        self._forget()

    def _forget(self) -> None:
        """Evict browsers without a result first, and never one with a running job."""
        count = sum(map(len, self._by_key.values()))
        ended = (key for key, own in self._by_key.items() if all(v.job.outcome for v in own))
        for key in sorted(ended, key=lambda key: not all(v.refused for v in self.of(key))):
            if count > _KEPT_IN_ALL or not self.of(key):
                count -= len(self._by_key.pop(key))


def _is_old(visit: Visit) -> bool:
    job, seconds = visit.job, 3600 * max(limits().keep_work_hours, 1)
    return bool(job.outcome) and time.monotonic() - job.ended_at > seconds
