"""Telling the user when a Hub call has to wait."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar, cast

from bitkiln.records.events import Emit, Event, ignore
from bitkiln.wording.units import human_seconds

_WORTH_SHOWING = 10.0

P = ParamSpec("P")
T = TypeVar("T")


class _Notices:
    """Connections that meet the same rate limit wait side by side, and share one notice."""

    def __init__(self, emit: Emit, patient: bool) -> None:
        self._emit, self._lock, self._until = emit, threading.Lock(), -math.inf
        self.patient, self._said = patient, set[str]()

    def say_once(self, message: str) -> None:
        with self._lock:
            if message not in self._said:
                self._said.add(message)
                self._emit(Event(stage="plan", message=message, notice=True))

    def show(self, seconds: float, what: str) -> None:
        with self._lock:
            until = time.monotonic() + seconds
            if abs(until - self._until) >= _WORTH_SHOWING:
                self._until = until
                self._emit(
                    Event(
                        stage="plan",
                        message=f"Waiting {human_seconds(seconds)} to {what}.",
                        notice=True,
                    )
                )


_notices: ContextVar[_Notices | None] = ContextVar("hub_wait_notices", default=None)


@contextmanager
def waits_shown(emit: Emit, *, patient: bool = True) -> Iterator[None]:
    """Waits and retries in here become notices. A new thread needs a copy of the context."""
    mark = _notices.set(_Notices(emit, patient))
    try:
        yield
    finally:
        _notices.reset(mark)


def shows_waits(command: Callable[P, T]) -> Callable[P, T]:
    """`waits_shown` as a decorator, for a command that takes `emit` by keyword."""

    @wraps(command)
    def shown(*arguments: P.args, **options: P.kwargs) -> T:
        with waits_shown(cast(Emit, options.get("emit", ignore))):
            return command(*arguments, **options)

    return shown


def may_be_long() -> bool:
    return bool((notices := _notices.get()) and notices.patient)


def show(seconds: float, what: str) -> bool:
    """Whether the wait is long enough to show. `what` completes "Waiting 5 min to ..."."""
    if seconds >= _WORTH_SHOWING and (notices := _notices.get()):
        notices.show(seconds, what)
    return seconds >= _WORTH_SHOWING


def show_retry(action: str, number: int) -> None:
    if notices := _notices.get():
        notices.say_once(f"The Hub failed or did not answer. Try {number} to {action}.")
