"""The app's job queue: running, queueing and refusing jobs."""

import asyncio
import math
import sys
import threading
import traceback
from collections.abc import AsyncIterator
from dataclasses import replace

from bitkiln.records.errors import BitkilnError, redact
from bitkiln.records.limits import limits
from bitkiln.records.outlook import Outlook
from bitkiln_ui.jobs.job import Job, Progress
from bitkiln_ui.jobs.lane import Lane
from bitkiln_ui.jobs.messages import Order, Outcome
from bitkiln_ui.jobs.process import CANCELLED, CHECKED
from bitkiln_ui.jobs.tasks import Plotted

_QUICK_AT_ONCE = 4
_QUICK_WAITING = 64
_QUICK_SECONDS = 300
_RESULTS_KEPT = 100


class JobQueue:
    """Plans and inspections have a lane of their own, so that they stay quick beside a job.

    An order that is `checked` starts there too, and changes lanes once its plan has passed.
    """

    def __init__(self, *, hosted: bool) -> None:
        bounds = limits()
        self._quick = Lane(_QUICK_AT_ONCE, _QUICK_WAITING, _QUICK_SECONDS)
        self._slow = Lane(
            bounds.max_jobs or math.inf,
            hosted * bounds.max_queue or math.inf,
            hosted * bounds.max_job_hours * 3600 or math.inf,
        )
        self._made: list[Job] = []
        self._lock = threading.RLock()
        self.by_event: dict[str, Job] = {}
        """The job that each running API call follows, under Gradio's id for that call."""

    def submit(self, order: Order, *, visitor: str = "", renews: bool = False) -> Job:
        """`visitor` shares out the turns, until a check finds the account."""
        job = Job(order, visitor)
        job.pay_with_this_request(renews=renews)
        with self._lock:
            (self._quick if order.quick or order.checked else self._slow).add(job)
            self._advance()
        return job

    def unfinished(self) -> list[Job]:
        with self._lock:
            return [*self._quick.jobs, *self._slow.jobs]

    def progress(self, job: Job) -> Progress:
        with self._lock:
            job = job.real
            for lane in (self._quick, self._slow):
                if job in lane.waiting:
                    place = lane.waiting.index(job) + 1
                    late = any(other.overdue for other in lane.running)
                    wait = None if late else lane.wait_of(job)
                    return Progress("queue", place=place, wait_seconds=wait)
            return replace(job.progress, seconds_left=None) if job.overdue else job.progress

    async def watch(self, job: Job) -> AsyncIterator[Progress]:
        """Yield each change until the job ends, without using one of Gradio's threads."""
        shown, ended = None, False
        while not ended:
            ended = job.real.outcome is not None
            if (progress := self.progress(job)) != shown:
                yield (shown := progress)
            await asyncio.sleep(0 if ended else 0.03 if job.real.order.quick else 0.2)

    def cancel(self, job: Job) -> None:
        with self._lock:
            if (job := job.real).outcome or not job.cancel():
                return
            for lane in (self._quick, self._slow):
                if job in lane.waiting:
                    lane.waiting.remove(job)
                    job.end(CANCELLED)

    def twin_of(self, outlook: Outlook, since: float = math.inf) -> Job | None:
        """The job that is making the same output, or that already made it."""
        with self._lock:
            for job in (*self._slow.jobs, *reversed(self._made)):
                if not (outlook.key and job.key == outlook.key) or job.cancelled:
                    continue
                if not job.outcome or job.ended_at > since:
                    return job
                if outlook.problem and job.outcome.stamp == outlook.stamp:
                    return job
        return None

    def _advance(self) -> None:
        for lane in (self._quick, self._slow):
            while job := lane.start_next():
                threading.Thread(target=self._run, args=(job, lane), daemon=True).start()

    def _run(self, job: Job, lane: Lane) -> None:
        checks = job.order.checked and lane is self._quick
        outlooks: list[Outlook] = []

        def admit(outlook: Outlook) -> float | None:
            outlooks.append(outlook)
            return self._start_at_once(job, outlook)

        try:
            outcome = job.run(lane.seconds, admit if checks else None)
        except BitkilnError as error:
            outcome = Outcome.of(error)
        except Exception:
            print(redact(traceback.format_exc(), job.order.token), file=sys.stderr, flush=True)
            outcome = Outcome(error="The server could not run the job. Try again in a minute.")
        with self._lock:
            (self._quick if job in self._quick.running else self._slow).running.remove(job)
            if outcome is CHECKED:
                self._line_up(job, outlooks[0])
            else:
                job.end(outcome)
                if job.key and not outcome.error:
                    self._made = [*self._made[-_RESULTS_KEPT:], job]
            self._advance()

    def _start_at_once(self, job: Job, outlook: Outlook) -> float | None:
        """The seconds that the job has, if the process that checked it can go straight on."""
        with self._lock:
            job.learn(outlook)
            if outlook.problem or self.twin_of(outlook, job.began_at) or not self._slow.has_room:
                return None
            self._quick.running.remove(job)
            self._slow.add(job)
            self._slow.start_next()
            job.admitted = True
            self._advance()
            return self._slow.seconds

    def _line_up(self, job: Job, outlook: Outlook) -> None:
        try:
            if job.cancelled:
                job.end(CANCELLED)
            elif twin := self.twin_of(outlook, job.began_at):
                job.join(twin)
            elif outlook.existing:
                job.admitted = True
                job.end(Outcome(Plotted(outlook.existing, None), existed=True))
            elif outlook.problem:
                job.end(Outcome.of(outlook.problem))
            else:
                self._slow.add(job)
                job.admitted, job.progress = True, replace(job.progress, stage="start", message="")
        except BitkilnError as error:
            job.end(Outcome.of(error))
