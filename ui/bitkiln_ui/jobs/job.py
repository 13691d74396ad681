"""A submitted order. Its own thread runs it, and any number of requests can watch."""

import asyncio
import contextvars
import secrets
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from bitkiln.records.events import Emit, Event
from bitkiln_ui.jobs import zerogpu
from bitkiln_ui.jobs.messages import GpuWanted, Order, Outcome, SliceEnded
from bitkiln_ui.jobs.process import JobProcess

_RENEWAL_SECONDS = 10


@dataclass(frozen=True)
class Progress:
    stage: str = "start"
    """One of the engine's, or start, queue, gpu or cancel."""
    message: str = ""
    done: float = 0
    total: float = 0
    seconds_left: float | None = None
    place: int = 0
    """In the queue: 1 is next, and 0 is running."""
    notices: tuple[str, ...] = ()


class Job:
    def __init__(self, order: Order) -> None:
        self.id = secrets.token_urlsafe(16)
        self.order = order
        self.progress = Progress()
        self.outcome: Outcome | None = None
        self.ended_at = 0.0
        self.stop = threading.Event()
        self.wants_gpu = False
        self._payer = contextvars.Context()
        self._renewed = threading.Event()
        self._renews = False

    def pay_with_this_request(self, *, renews: bool) -> None:
        """A request's ZeroGPU token expires. With `renews`, a fresh one comes before a slice."""
        self._payer, self._renews, self.wants_gpu = contextvars.copy_context(), renews, False
        self._renewed.set()

    def wait_at(self, place: int) -> None:
        self.progress = Progress("queue", place=place) if place else Progress()

    def run(self, seconds: float) -> Outcome:
        try:
            return JobProcess(self.order, self._note, self._lend, self.stop).run(seconds)
        finally:
            self._payer = contextvars.Context()

    async def watch(self, *, until_gpu: bool = False) -> AsyncIterator[Progress]:
        """Each change, until there is an outcome. It takes up none of Gradio's threads."""
        shown = None
        while not self.outcome and not (until_gpu and self.wants_gpu):
            if self.progress != shown:
                yield (shown := self.progress)
            await asyncio.sleep(0.03 if self.order.quick else 0.2)
        if self.progress != shown:
            yield self.progress

    def _note(self, event: Event) -> None:
        old = self.progress
        if event.notice:
            self.progress = replace(old, notices=(*old.notices, event.message))
        elif not self.stop.is_set():
            self.progress = Progress(
                event.stage,
                event.message,
                event.done,
                event.total,
                event.seconds_left,
                notices=old.notices,
            )

    def _lend(self, wanted: GpuWanted, emit: Emit, stop: threading.Event) -> SliceEnded:
        self._note(Event("gpu", "", seconds_left=self.progress.seconds_left))
        if self._renews:
            self._renewed.clear()
            self.wants_gpu = True
            if not self._renewed.wait(_RENEWAL_SECONDS):
                # The tab was closed. Its last token may still be good.
                self._renews = self.wants_gpu = False
        if stop.is_set():
            return SliceEnded()
        return self._payer.copy().run(zerogpu.run_on_gpu, wanted, emit, stop)
