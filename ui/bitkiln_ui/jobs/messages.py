"""The messages between a job's process and the server."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from bitkiln.records.errors import BitkilnError, SeveralModels, redacted
from bitkiln.records.events import Emit, Event
from bitkiln.records.outlook import Outlook
from bitkiln.records.plan import GpuNeed


@dataclass(frozen=True)
class Started:
    memory_budget: int


@dataclass(frozen=True)
class Claimed:
    folder: Path


@dataclass(frozen=True)
class GpuWanted:
    folder: Path
    need: GpuNeed


@dataclass(frozen=True)
class SliceEnded:
    """After a `refusal` the CPU takes over. An `error` ends the job."""

    refusal: str | None = None
    error: BitkilnError | None = None


@dataclass(frozen=True)
class Outcome:
    value: object = None
    error: str | None = None
    about: str | None = None
    """The option that the error is about."""
    stamp: str | None = None
    """A stamp of the destinations' contents when the job ended."""
    choices: tuple[str, ...] = ()
    """Values for that option which would end the error."""
    existed: bool = False
    """Whether the value is of an output that was there already."""

    @classmethod
    def of(cls, error: BitkilnError, token: str | None = None) -> "Outcome":
        choices = error.choices if isinstance(error, SeveralModels) else ()
        return cls(error=redacted(error.message, token), about=error.about, choices=choices)


class Line:
    """The job's end of the pipe, with the callbacks that the engine takes."""

    def __init__(self, pipe: Connection, checks: bool = False) -> None:
        self._pipe = pipe
        self.checks = checks
        """Whether the server wants the job's `Outlook` before any work."""
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self._pipe.send(message)
        if isinstance(message, Outlook) or (isinstance(message, Event) and message.final):
            # The server either says to go on, or ends this process.
            self._pipe.recv()

    def claimed(self, folder: Path) -> None:
        self.send(Claimed(folder))

    def gpu(self, folder: Path, need: GpuNeed, emit: Emit) -> str | None:
        self.send(GpuWanted(folder, need))
        while isinstance(reply := self._pipe.recv(), Event):
            emit(reply)
        ended: SliceEnded = reply
        if ended.error:
            raise ended.error
        return ended.refusal


@dataclass(frozen=True)
class Order:
    task: Callable[[Line], object] = field(repr=False)
    """Runs in a process of its own, so it and its result must pickle."""
    token: str | None = field(default=None, repr=False)
    quick: bool = False
    """Reads headers only, and so does not wait behind jobs."""
    checked: bool = False
    """It is planned before it waits, can be resumed, and is joined by an equal request."""
    upload: Path | None = None

    @classmethod
    def spent(cls) -> "Order":
        """A placeholder for a finished job's order, since the real one holds a token."""
        return cls(id, quick=True)
