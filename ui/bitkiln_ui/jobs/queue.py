"""Who runs now, who waits, and who is told to come back later."""

import math
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field, replace

from bitkiln.records.errors import BitkilnError, redact
from bitkiln.records.limits import limits
from bitkiln_ui.jobs.job import Job
from bitkiln_ui.jobs.messages import Order, Outcome
from bitkiln_ui.jobs.process import CANCELLED

_QUICK_AT_ONCE = 4
_QUICK_WAITING = 64
_QUICK_SECONDS = 300
_UNSEEN_RESULTS = 100


@dataclass
class _Lane:
    at_once: float
    most_waiting: float
    seconds: float
    running: int = 0
    waiting: list[Job] = field(default_factory=list)


class JobQueue:
    """Plans and inspections have a lane of their own, so that they stay quick beside a job."""

    def __init__(self, *, hosted: bool) -> None:
        bounds = limits()
        self._quick = _Lane(_QUICK_AT_ONCE, _QUICK_WAITING, _QUICK_SECONDS)
        self._slow = _Lane(
            bounds.max_jobs or math.inf,
            hosted * bounds.max_queue or math.inf,
            hosted * bounds.max_job_hours * 3600 or math.inf,
        )
        self._jobs: dict[str, Job] = {}
        self._lock = threading.RLock()
        self.by_event: dict[str, Job] = {}
        """The job that each running API call follows, under Gradio's id for that call."""

    def submit(self, order: Order, *, renews: bool = False) -> Job:
        with self._lock:
            job = self._equal(order)
            lane = self._lane(order)
            if not job and len(lane.waiting) >= lane.most_waiting:
                raise BitkilnError(
                    f"The queue is full, with {len(lane.waiting)} waiting. Try again in a minute."
                )
            if not job:
                job = Job(order)
                self._jobs[job.id] = job
                lane.waiting.append(job)
            if not job.outcome:
                job.pay_with_this_request(renews=renews)
            self._advance(lane)
            return job

    def find(self, job_id: object) -> Job | None:
        return self._jobs.get(job_id) if isinstance(job_id, str) else None

    def all(self) -> list[Job]:
        with self._lock:
            return list(self._jobs.values())

    def cancel(self, job: Job) -> None:
        with self._lock:
            job.stop.set()
            job.progress = replace(job.progress, stage="cancel", message="", total=0)
            if job in (lane := self._lane(job.order)).waiting:
                lane.waiting.remove(job)
                self._finish(job, CANCELLED)

    def leave(self, job: Job) -> Outcome | None:
        """A watcher goes, and takes the outcome if there is one. Only a job with a key goes on."""
        with self._lock:
            outcome = job.outcome
            if outcome or not job.order.key:
                self._jobs.pop(job.id, None)
                if not outcome:
                    self.cancel(job)
            return outcome

    def forget_unseen(self, seconds: float = math.inf) -> None:
        with self._lock:
            ended = [job for job in self._jobs.values() if job.outcome]
            for number, job in enumerate(reversed(ended)):
                if number >= _UNSEEN_RESULTS or time.monotonic() - job.ended_at > seconds:
                    del self._jobs[job.id]

    def _equal(self, order: Order) -> Job | None:
        """A job that is under way, or that succeeded after its visitor had left."""
        for job in self._jobs.values():
            useful = not job.outcome.error if job.outcome else job.progress.stage != "cancel"
            if order.key and job.order.key == order.key and useful:
                return job
        return None

    def _lane(self, order: Order) -> _Lane:
        return self._quick if order.quick else self._slow

    def _advance(self, lane: _Lane) -> None:
        while lane.waiting and lane.running < lane.at_once:
            job = lane.waiting.pop(0)
            job.wait_at(0)
            lane.running += 1
            threading.Thread(target=self._run, args=(job, lane), daemon=True).start()
        for place, job in enumerate(lane.waiting, 1):
            job.wait_at(place)

    def _run(self, job: Job, lane: _Lane) -> None:
        try:
            outcome = job.run(lane.seconds)
        except BitkilnError as error:
            outcome = Outcome(error=str(error))
        except Exception:
            print(redact(traceback.format_exc(), job.order.token), file=sys.stderr, flush=True)
            outcome = Outcome(error="The server could not run the job. Try again in a minute.")
        with self._lock:
            lane.running -= 1
            self._finish(job, outcome)

    def _finish(self, job: Job, outcome: Outcome) -> None:
        job.ended_at, job.outcome = time.monotonic(), outcome
        self.forget_unseen()
        self._advance(self._lane(job.order))
