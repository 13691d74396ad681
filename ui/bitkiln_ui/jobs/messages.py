"""The messages between a job's process and the server."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Emit, Event


@dataclass(frozen=True)
class Started:
    memory_budget: int


@dataclass(frozen=True)
class Claimed:
    folder: Path


@dataclass(frozen=True)
class GpuWanted:
    folder: Path
    seconds: float


@dataclass(frozen=True)
class SliceEnded:
    """After a `refusal` the CPU takes over. An `error` ends the job."""

    refusal: str | None = None
    error: BitkilnError | None = None


@dataclass(frozen=True)
class Outcome:
    value: object = None
    error: str | None = None


class Line:
    """The job's end of the pipe, with the callbacks that the engine takes."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            self._pipe.send(message)

    def claimed(self, folder: Path) -> None:
        self.send(Claimed(folder))

    def gpu(self, folder: Path, seconds: float, emit: Emit) -> str | None:
        self.send(GpuWanted(folder, seconds))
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
    key: str | None = None
    """With a key, the job goes on after its visitor leaves, and the same key rejoins it."""
    upload: Path | None = None
