"""Each browser's recent jobs. The server alone knows their state, and a page only shows it."""

import re
import time
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from bitkiln.records.limits import limits
from bitkiln_ui.jobs.job import Job

_KEY = re.compile(r"[0-9a-f]{32}([0-9a-f]{8})?")
_KEPT_EACH = 12
_KEPT_IN_ALL = 1000
_MOST_WINDOWS = 20


def browser_of(key: str) -> str:
    return key[:32]


@dataclass(kw_only=True)
class Visit:
    """One press of a tab's button."""

    tab: str
    title: str
    values: dict[Any, Any]
    """The form as it was, by control, without its token."""
    asked: Job
    had_token: bool = False
    uploads: frozenset[str] = frozenset()
    """The fields that held a file."""
    number: int = field(default_factory=lambda: time.time_ns() // 1000)
    windows: dict[str, int] = field(default_factory=dict)
    """The keys that show it, each with the time since which it does."""

    @property
    def job(self) -> Job:
        return self.asked.real

    @property
    def refused(self) -> bool:
        return bool(self.job.outcome) and not self.job.admitted

    def show_in(self, key: str, since: int) -> None:
        self.windows = dict([*self.windows.items(), (key, since)][-_MOST_WINDOWS:])


@dataclass
class Visits:
    """A key is random, and told to nobody else. It names a browser, and then one of its windows."""

    _by_browser: dict[str, list[Visit]] = field(default_factory=dict)

    @staticmethod
    def accepts(key: object) -> TypeGuard[str]:
        return isinstance(key, str) and bool(_KEY.fullmatch(key))

    def of(self, key: object) -> list[Visit]:
        """Those of all the browser's windows, the newest first."""
        own = self._by_browser.get(browser_of(key), []) if self.accepts(key) else []
        return [visit for visit in own if not _is_old(visit)]

    def shown(self, key: Any, tab: str | None = None) -> list[Visit]:
        """Those of this window, the one that it turned to last first."""
        own = (v for v in self.of(key) if key in v.windows and tab in (None, v.tab))
        return sorted(own, key=lambda visit: -visit.windows[key])

    def latest(self, key: object, tab: str) -> Visit | None:
        return next(iter(self.shown(key, tab)), None)

    def result(self, key: object, tab: str) -> Visit | None:
        """The last job that got past its checks, if it succeeded."""
        last = next((visit for visit in self.shown(key, tab) if visit.job.admitted), None)
        return last if last and last.job.outcome and not last.job.outcome.error else None

    def adopt(self, key: str) -> None:
        """A new window goes on where the browser's others were."""
        for visit in self.of(key) if not self.shown(key) else ():
            visit.show_in(key, visit.number)

    def add(self, key: str, new: Visit) -> None:
        new.show_in(key, new.number)
        earlier = [v for v in self.of(key) if not (v.refused and v.tab == new.tab)]
        kept = [v for n, v in enumerate(earlier, 1) if n < _KEPT_EACH or not v.job.outcome]
        self._by_browser.pop(browser_of(key), None)
        self._by_browser[browser_of(key)] = [new, *kept]
        self._forget()

    def _forget(self) -> None:
        """Evict browsers without a result first, and never one with a running job."""
        count = sum(map(len, self._by_browser.values()))
        ended = (key for key, own in self._by_browser.items() if all(v.job.outcome for v in own))
        for key in sorted(ended, key=lambda key: not all(v.refused for v in self.of(key))):
            if count > _KEPT_IN_ALL or not self.of(key):
                count -= len(self._by_browser.pop(key))


def _is_old(visit: Visit) -> bool:
    job, seconds = visit.job, 3600 * max(limits().keep_work_hours, 1)
    return bool(job.outcome) and time.monotonic() - job.ended_at > seconds
