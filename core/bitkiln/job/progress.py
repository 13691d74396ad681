"""Adding the time left to a job's events."""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from bitkiln.job.stages import STAGES
from bitkiln.records.events import Emit, Event
from bitkiln.records.plan import Plan, stages_of

_QUIET_SECONDS = 0.1
# The stages that an event shows to be over, though a resumed job may never report them.
_OVER = {
    stage.name: [s.name for s in STAGES[:place] if not (s.overlaps and stage.overlaps)]
    for place, stage in enumerate(STAGES)
}


class Progress:
    """An `Emit` that may be called from any thread. It passes on ten events a second at most."""

    def __init__(self, plans: Sequence[Plan], emit: Emit) -> None:
        self._planned, self._emit = stages_of(plans), emit
        self._several_files = len(plans[0].shards) > 1
        self._lock = threading.Lock()
        self._left = dict(self._planned)
        self._shares: dict[str, float] = {}
        self._starts: dict[str, tuple[float, float]] = {}
        self._counted: set[str] = set()
        self._sent = 0.0

    def switch(self, plans: Sequence[Plan], shares: dict[str, float]) -> None:
        """Use other plans' estimates for the work that remains after these shares."""
        with self._lock:
            self._planned, self._shares = stages_of(plans), dict(shares)
            self._starts.clear()
            self._counted.clear()
            self._left = {s: t * (1 - self._shares.get(s, 0)) for s, t in self._planned.items()}

    @property
    def seconds_left(self) -> float:
        left = self._left
        # Stages that run side by side all go at the pace of the slowest, so they do not add up.
        together = [stage.name for stage in STAGES if stage.overlaps and self._several_files]
        if together and left.keys() & {"sensitivity", "calibrate"}:
            together.remove("fetch")
        in_turn = sum(seconds for stage, seconds in left.items() if stage not in together)
        return in_turn + max((left[stage] for stage in together), default=0)

    def __call__(self, event: Event) -> None:
        with self._lock:
            now, new = time.monotonic(), event.stage not in self._starts
            self._update(event, now)
            if (
                new
                or event.notice
                or event.done >= event.total
                or now - self._sent > _QUIET_SECONDS
            ):
                self._sent = now
                self._emit(replace(event, seconds_left=self.seconds_left))

    def _update(self, event: Event, now: float) -> None:
        share = min(event.done / event.total, 1) if event.total else 0
        if event.total and event.stage not in self._counted:
            # A resumed stage may first do something that it does not count.
            self._counted.add(event.stage)
            self._starts.pop(event.stage, None)
        began, first = self._starts.setdefault(event.stage, (now, share))
        for stage in self._left.keys() & _OVER.get(event.stage, ()):
            self._left[stage], self._shares[stage] = 0, 1
        if not event.total or event.stage not in self._left:
            return
        self._shares[event.stage] = share
        planned = self._planned[event.stage]
        # Blend the plan's estimate, weighted as 5% of the stage, with the speed measured so far.
        self._left[event.stage] = (
            (1 - share) * (now - began + 0.05 * planned) / (share - first + 0.05)
        )
