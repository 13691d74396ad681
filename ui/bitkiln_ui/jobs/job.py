"""A submitted order. Its own thread runs it, and any number of requests can watch."""

import contextvars
import threading
import time
from dataclasses import dataclass, replace

from bitkiln.records.events import Emit, Event
from bitkiln.records.outlook import Outlook
from bitkiln_ui.jobs import zerogpu
from bitkiln_ui.jobs.messages import GpuWanted, Order, Outcome, SliceEnded
from bitkiln_ui.jobs.process import Admit, JobProcess

_RENEWAL_SECONDS = 10
# For the waits behind work that has no plan, such as a comparison.
_UNKNOWN_SECONDS = 60
_GRACE_SECONDS = 5
_TOO_LATE = "It was too late to cancel: the output was already being published."


@dataclass(frozen=True)
class Progress:
    stage: str = "start"
    """An engine stage, or start, queue, gpu or cancel."""
    message: str = ""
    done: float = 0
    total: float = 0
    seconds_left: float | None = None
    place: int = 0
    """In the queue: 1 is next, and 0 is running."""
    notices: tuple[str, ...] = ()
    wait_seconds: float | None = None
    """In the queue: about how long until it starts. None if a job ahead is overdue."""


class Job:
    def __init__(self, order: Order, visitor: str = "") -> None:
        self.order, self.visitor = order, visitor
        self.progress = Progress()
        self.outcome: Outcome | None = None
        self.began_at, self.ended_at = time.monotonic(), 0.0
        self._moved_at = self.began_at
        self.key: str | None = None
        self.turn = (0, 0)
        """Its round in the queue, and how many jobs its visitor already had there."""
        self.admitted = not order.checked
        self.cancelled = self.wants_gpu = False
        self._twin: Job | None = None
        self._estimate: float = 1 if order.quick else _UNKNOWN_SECONDS
        self._publishing = False
        self._published: tuple[str, ...] = ()
        self._deciding = threading.Lock()
        self._stop = threading.Event()
        self._payer = contextvars.Context()
        self._renewed = threading.Event()
        self._renews = False

    @classmethod
    def refused(cls, outcome: Outcome) -> "Job":
        """A job that was refused before it had an order."""
        job = cls(Order.spent())
        job.admitted = False
        job.end(outcome)
        return job

    @property
    def real(self) -> "Job":
        """The job that does the work: this one, or the equal one that it joined."""
        return self._twin or self

    @property
    def seconds_left(self) -> float:
        left = self.progress.seconds_left
        return self._estimate if left is None else left

    @property
    def overdue(self) -> bool:
        """Whether it has made no progress for so long that its estimate says nothing."""
        return time.monotonic() - self._moved_at > self.seconds_left + _GRACE_SECONDS

    @property
    def cancel_note(self) -> str:
        """A job that was not checked yet may be the rerun of one that has published."""
        if self._published:
            return f"Cancelled. Already published: {', '.join(self._published)}."
        return "Cancelled." + " Nothing was published." * bool(self.key)

    def pay_with_this_request(self, *, renews: bool) -> None:
        """A request's ZeroGPU token expires. With `renews`, a fresh one comes before a slice."""
        self._payer, self._renews, self.wants_gpu = contextvars.copy_context(), renews, False
        self._renewed.set()

    def learn(self, outlook: Outlook) -> None:
        self.key, self._estimate = outlook.key, outlook.plan.seconds()
        self.visitor, self._published = outlook.account or self.visitor, outlook.published

    def run(self, seconds: float, admit: Admit | None = None) -> Outcome:
        with self._deciding:
            self._moved_at = time.monotonic()
            if not self.cancelled:
                self._stop = threading.Event()
        return JobProcess(self.order, self._note, self._lend, self._stop, admit).run(seconds)

    def cancel(self) -> bool:
        """False once it is publishing: a commit that is under way may land whatever is done."""
        with self._deciding:
            old = self.progress
            if self._publishing:
                notices = tuple(dict.fromkeys([*old.notices, _TOO_LATE]))
                self.progress = replace(old, notices=notices)
                return False
            self.cancelled = True
            self._stop.set()
            self.progress = replace(old, stage="cancel", message="", total=0)
            return True

    def join(self, twin: "Job") -> None:
        if not twin.outcome:
            twin._payer, twin._renews = self._payer, self._renews
        self._twin = twin
        self._forget_token()

    def end(self, outcome: Outcome) -> None:
        self._forget_token()
        self.ended_at, self.outcome = time.monotonic(), outcome

    def _forget_token(self) -> None:
        """Drop the token from the order, and from the request that pays for the GPU."""
        self.order, self._payer = Order.spent(), contextvars.Context()

    def _note(self, event: Event) -> None:
        with self._deciding:
            old = self.progress
            if event.published:
                self._published = tuple(dict.fromkeys([*self._published, event.published]))
            if event.notice:
                self.progress = replace(old, notices=(*old.notices, event.message))
            elif not self._stop.is_set():
                self._moved_at = time.monotonic()
                self._publishing |= event.final
                self.progress = Progress(
                    event.stage,
                    event.message,
                    event.done,
                    event.total,
                    event.seconds_left,
                    notices=old.notices,
                )

    def _lend(self, wanted: GpuWanted, emit: Emit, stop: threading.Event) -> SliceEnded:
        self._note(Event(stage="gpu", message="", seconds_left=self.progress.seconds_left))
        if self._renews:
            self._renewed.clear()
            self.wants_gpu = True
            if not self._renewed.wait(_RENEWAL_SECONDS):
                # The tab was closed. Its last token may still be good, and it may come back.
                self._renews = False
        if stop.is_set():
            return SliceEnded()
        return self._payer.copy().run(zerogpu.run_on_gpu, wanted, emit, stop)
