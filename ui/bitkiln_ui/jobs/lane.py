"""A queue of jobs in which visitors take turns."""

import heapq
from dataclasses import dataclass, field

from bitkiln.records.errors import BitkilnError
from bitkiln_ui.jobs.job import Job


@dataclass
class Lane:
    """A visitor has one job in each round, and a newcomer joins the next."""

    at_once: float
    most_waiting: float
    seconds: float
    running: list[Job] = field(default_factory=list)
    waiting: list[Job] = field(default_factory=list)
    _round: int = 0

    @property
    def jobs(self) -> list[Job]:
        return [*self.running, *self.waiting]

    @property
    def has_room(self) -> bool:
        return not self.waiting and len(self.running) < self.at_once

    def add(self, job: Job) -> None:
        """A visitor's first job is refused only if `most_waiting` other visitors wait."""
        own = [other.turn[0] for other in self.jobs if other.visitor == job.visitor]
        ahead = self.waiting if own else {other.visitor for other in self.waiting}
        if len(ahead) >= self.most_waiting:
            raise BitkilnError(
                f"The queue is full, with {len(self.waiting)} waiting. Try again in a minute."
            )
        job.turn = max([self._round, *own]) + 1, len(own)
        self.waiting = sorted([*self.waiting, job], key=lambda other: other.turn)

    def start_next(self) -> Job | None:
        if not self.waiting or len(self.running) >= self.at_once:
            return None
        self.running.append(job := self.waiting.pop(0))
        self._round = max(self._round, job.turn[0])
        return job

    def wait_of(self, job: Job) -> float:
        """Seconds until it starts, by the estimates of the jobs before it."""
        free_in = sorted(other.seconds_left for other in self.running) or [0]
        for other in self.waiting[: self.waiting.index(job)]:
            heapq.heapreplace(free_in, free_in[0] + other.seconds_left)
        return free_in[0]
