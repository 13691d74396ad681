"""Progress, as every view receives it."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Event:
    """`stage` is plan, fetch, sensitivity, calibrate, quantize, verify, measure, card or publish.

    `done` and `total` count that stage's work; a `total` of 0 means that it is not countable.
    `seconds_left` is for the whole job. A `notice` is worth keeping on screen.
    """

    stage: str
    message: str
    done: float = 0
    total: float = 0
    seconds_left: float | None = None
    notice: bool = False
    final: bool = False
    """The job is about to publish, so cancelling may be too late."""
    published: str = ""
    """A destination that was just published, in a job that has more to go."""

    @classmethod
    def of_publishing(cls, place: str) -> "Event":
        return cls(
            stage="publish", message=f"Published so far: {place}.", notice=True, published=place
        )


Emit = Callable[[Event], None]


def ignore(event: Event) -> None:
    """An `Emit` that discards events."""


def relay(events: Generator[Event, None, Any], emit: Emit) -> Any:
    """Run a step to its end, passing its events on, and return its result."""
    with closing(events):
        while True:
            try:
                event = next(events)
            except StopIteration as end:
                return end.value
            emit(event)
