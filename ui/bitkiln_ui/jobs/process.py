"""Running one order in a process of its own, which can be killed and can die alone."""

import multiprocessing
import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil

import bitkiln
from bitkiln.records.advice import Message
from bitkiln.records.events import Emit, Event, ignore
from bitkiln.records.outlook import Outlook
from bitkiln.storage.work_folder import discard, work_root
from bitkiln.wording.units import human_bytes, human_seconds
from bitkiln_ui.jobs import child, tasks
from bitkiln_ui.jobs.messages import Claimed, GpuWanted, Order, Outcome, SliceEnded, Started

Lend = Callable[[GpuWanted, Emit, threading.Event], SliceEnded]
"""Does one slice on a GPU, and leaves early once the event is set."""
Admit = Callable[[Outlook], float | None]
"""Gives a checked job the seconds that it has from here on, or None if it may not go on now."""

CANCELLED = Outcome(error="Cancelled.")
CHECKED = Outcome()
_DIED = Outcome(
    error="The job's process was killed, perhaps for lack of memory. Start it again to go on from "
    "its last finished part."
)
_WATCH_SECONDS = 0.1
_TAKE_BACK_SECONDS = 60


@cache
def launcher() -> Any:
    """Use a fork server, so that no job inherits the app's threads, patches or tokens."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    # The fork server is a new interpreter, which does not get this one's sys.path.
    roots = [str(Path(bitkiln.__file__).parents[1]), str(Path(__file__).parents[2])]
    paths = filter(None, [*roots, os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bitkiln_ui.jobs.child", "bitkiln_ui.jobs.preload"])
    forkserver.ensure_running()
    return context


class JobProcess:
    def __init__(
        self,
        order: Order,
        emit: Emit,
        run_on_gpu: Lend,
        stop: threading.Event,
        admit: Admit | None = None,
    ) -> None:
        self._token, self._admit = order.token, admit
        self._emit, self._lend, self._stop = emit, run_on_gpu, stop
        self._pipe, self._far_end = launcher().Pipe()
        self._lender: threading.Thread | None = None
        self._memory = float("inf")
        self._claimed: Path | None = None
        self._resumable = True
        # Work that cannot be resumed names no folder, so it gets one to make its folders in.
        self._scratch = None if order.checked or order.quick else _scratch_folder()
        arguments = (order, self._far_end, self._scratch, bool(admit))
        self._process = launcher().Process(target=child.work, args=arguments, daemon=True)

    def run(self, seconds: float) -> Outcome:
        """Run the order. Returns once its process and any work that cannot resume are gone."""
        with self._pipe:
            with self._far_end:
                self._process.start()
            try:
                outcome = self._watch(seconds)
            finally:
                late = self._end()
        if self._claimed and self._token and not self._resumable:
            order = Order(partial(tasks.take_back, self._claimed, self._token), self._token, True)
            JobProcess(order, ignore, self._lend, threading.Event()).run(_TAKE_BACK_SECONDS)
        for folder in (self._scratch, None if self._resumable else self._claimed):
            if folder:
                discard(folder)
        return late or outcome

    def _watch(self, seconds: float) -> Outcome:
        began, self._seconds = time.monotonic(), seconds
        while not self._stop.is_set():
            if outcome := self._read(_WATCH_SECONDS):
                return outcome
            if not self._process.is_alive():
                return _DIED
            if self._resident() > self._memory:
                self._resumable = False
                limit = f" The limit here is {human_bytes(self._memory)}."
                return Outcome(error=Message(child.OUT_OF_MEMORY, limit))
            if time.monotonic() > began + self._seconds:
                return Outcome(
                    error=f"Stopped after {human_seconds(self._seconds)}, the limit here. Start it "
                    "again: a quantization goes on from its last finished part."
                )
        self._resumable = False
        return CANCELLED

    def _read(self, patience: float) -> Outcome | None:
        try:
            message = self._pipe.recv() if self._pipe.poll(patience) else None
        except (EOFError, OSError):
            return _DIED
        match message:
            case Outcome():
                return message
            case Event():
                self._emit(message)
                if message.final:
                    self._let_go_on()
            case Outlook() if self._admit and not self._stop.is_set():
                if (seconds := self._admit(message)) is None:
                    return CHECKED
                self._seconds = seconds
                self._let_go_on()
            case Started(budget):
                self._memory = budget
            case Claimed(folder):
                self._claimed = folder
            case GpuWanted() if not self._stop.is_set():
                self._lender = threading.Thread(target=self._slice, args=(message,), daemon=True)
                self._lender.start()
        return None

    def _let_go_on(self) -> None:
        with suppress(OSError):
            if not self._stop.is_set():
                self._pipe.send(None)

    def _slice(self, wanted: GpuWanted) -> None:
        def send(message: object) -> None:
            with suppress(OSError):
                if not self._stop.is_set():
                    self._pipe.send(message)

        send(self._lend(wanted, send, self._stop))

    def _end(self) -> Outcome | None:
        """Gives the outcome of a job that finished just before it was killed."""
        self._stop.set()
        # The process holds the folder's lock, which must last while a GPU worker writes there.
        while self._lender and self._lender.is_alive():
            if self._read(_WATCH_SECONDS):
                self._lender.join()
        self._process.kill()
        self._process.join()
        while self._pipe.poll():
            if outcome := self._read(0):
                return None if outcome is _DIED else outcome
        return None

    def _resident(self) -> int:
        """Resident memory without mapped files, whose pages the system can reclaim."""
        try:
            memory = psutil.Process(self._process.pid).memory_info()
        except psutil.Error:
            return 0
        return int(memory.rss - getattr(memory, "shared", 0))


def _scratch_folder() -> Path:
    """Named like a work folder, so that a sweep finds it if the server is killed."""
    return work_root() / f"bitkiln-{uuid.uuid4().hex}"
