"""Where a measurement stands, so that the next slice or the CPU can go on from there."""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from bitkiln.part import Deadline, Part
from bitkiln.records.events import Event

T = TypeVar("T")

MARK = "measuring"
_FILE = "measuring.pt"


class OutOfTime(BaseException):
    """The deadline is near. Not an Exception, which measuring would treat as a model fault."""


@dataclass(frozen=True)
class Saved:
    types: tuple[str, ...]
    share: float


class Bookmark:
    """The results of finished steps, by name: tensors and plain data, which must not change."""

    def __init__(self, deadline: Deadline | None = None) -> None:
        self.values: dict[str, Any] = {}
        self.share = 0.0
        self._deadline = deadline or Deadline()
        self._began, self._last = time.monotonic(), -1.0

    def begin(self) -> None:
        """Raise if a step as long as the last would miss the deadline. The first always runs."""
        if self._last >= 0 and not self._deadline.allows(self._last + 1):
            raise OutOfTime
        self._began = time.monotonic()

    def keep(self, name: str, value: Any) -> None:
        self.values[name], self._last = value, time.monotonic() - self._began

    def once(
        self, name: str, step: Callable[[], Generator[Event, None, T]]
    ) -> Generator[Event, None, T]:
        if name not in self.values:
            self.begin()
            self.keep(name, (yield from step()))
        found: T = self.values[name]
        return found

    def load(self, parts: Sequence[Part], device: torch.device) -> None:
        """What was saved for just these types, if anything."""
        saved = parts[0].load_mark(MARK, Saved)
        if saved and saved.types == _types(parts):
            path = parts[0].folder / _FILE
            self.values = torch.load(path, map_location=device, weights_only=True)
            self.share = saved.share

    def save(self, parts: Sequence[Part]) -> None:
        if self._last >= 0:
            saved = Saved(_types(parts), self.share)
            parts[0].save_state(MARK, _FILE, self.values, saved)
            for other in parts[1:]:
                other.mark_done(MARK, Saved((), self.share))


def saved_share(part: Part) -> float:
    return saved.share if (saved := part.load_mark(MARK, Saved)) else 0


def drop_bookmark(part: Part) -> None:
    part.marks.forget(MARK)
    (part.folder / _FILE).unlink(missing_ok=True)


def _types(parts: Sequence[Part]) -> tuple[str, ...]:
    return tuple(part.plan.recipe.name for part in parts)
