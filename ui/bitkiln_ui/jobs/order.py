"""One piece of engine work that a visitor has asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from bitkiln_ui.jobs.line import Line


@dataclass(frozen=True)
class Order:
    task: Callable[[Line], object] = field(repr=False)
    """Runs in a process of its own, so it and its result must pickle."""
    token: str | None = field(default=None, repr=False)
    quick: bool = False
    """Reads headers only, and so does not wait behind jobs."""
    key: str | None = None
    """An order with a key outlives its visitor, and an equal key finds it again."""
    upload: Path | None = None
