"""Fetching, writing and uploading a job's shards, all three at once."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context

from bitkiln.job.destinations import Destinations
from bitkiln.part import Part, upload_mark
from bitkiln.records.errors import Interrupted
from bitkiln.records.events import Emit, Event
from bitkiln.records.plan import Shard
from bitkiln.records.tensors import Span
from bitkiln.storage.mirror.mirror import Mirror
from bitkiln.storage.repo import Repo
from bitkiln.wording.units import human_bytes

_STOPPING_SECONDS = 2


class _Stopped(Exception):
    """Stops a download after its job has failed or was cancelled."""


class Downloads:
    """Fetches spans of one repo, and reports progress towards `wanted`, which is all of them."""

    def __init__(self, repo: Repo, wanted: Sequence[Span], emit: Emit) -> None:
        assert isinstance(repo, Mirror)
        self.mirror = repo
        self.stopped = False
        self._emit = emit
        self._done, self._total = 0, repo.missing_bytes(wanted)
        self._counting = threading.Lock()

    def fetch(self, spans: Sequence[Span], *, complete: bool = True) -> None:
        self.mirror.fetch_checked(spans, self._count, complete=complete)

    def _count(self, size: int) -> None:
        if self.stopped:
            raise _Stopped
        with self._counting:
            self._done += size
            # A damaged file in the cache was not counted as missing.
            self._total = max(self._total, self._done)
            message = f"{human_bytes(self._done)} of {human_bytes(self._total)}"
            self._emit(Event(stage="fetch", message=message, done=self._done, total=self._total))


def fetch_whole(repo: Repo, spans: Sequence[Span], emit: Emit) -> None:
    Downloads(repo, spans, emit).fetch(spans)


def fetch(part: Part, emit: Emit, *, everything: bool) -> None:
    """The adapter, and with `everything` the model too. Otherwise `Transfers` fetches that."""
    if adapter := part.repos.adapter:
        fetch_whole(adapter, part.source.adapter_spans, emit)
    if everything:
        fetch_whole(part.repos.model, _spans(part, part.plan.shards), emit)


class Transfers:
    """Three threads, each of which takes the shards in order. The first failure ends them all.

    A streamed shard books its source and its output before it is fetched, and each is given back
    when it is deleted. So the disk holds no more than the plan says, however uneven the shards are.
    """

    def __init__(self, part: Part, destinations: Destinations, emit: Emit) -> None:
        self._part, self._destinations, self._emit = part, destinations, emit
        self._shards = part.plan.shards
        # Measuring reads the source of finished shards too.
        measures = part.plan.measure and not part.is_done("measure")
        self._needs = [
            {*_spans(part, [shard])} if measures or not part.is_done(shard.file) else set()
            for shard in self._shards
        ]
        # An untied head may read the embedding's bytes again.
        self._last_use = {span: n for n, spans in enumerate(self._needs) for span in spans}
        self._downloads = Downloads(part.repos.model, list(self._last_use), emit)
        self._free = part.plan.disk_bytes if part.plan.streamed else math.inf
        self._fetched = self._written = self._uploaded = 0
        self._failure: BaseException | None = None
        self._left_behind = False
        self._changed = threading.Condition()

    @contextmanager
    def running(self) -> Iterator[Iterator[Shard]]:
        """Each shard once it is fetched. The caller writes it before asking for the next."""
        for shard in self._shards:
            if self._part.is_done(shard.file):
                self._drop({*_spans(self._part, [shard])} - self._last_use.keys())
        threads = [self._start(self._fetch), self._start(self._upload)]
        try:
            yield self._to_write()
            self._wait(lambda: self._uploaded == len(self._shards))
        except BaseException as error:
            self._fail(error)
            # The client cannot stop an upload. After a fault, let it finish so that it is kept.
            # After a cancel, do not wait for it.
            patient = isinstance(error, Interrupted | OSError)
            for thread in threads:
                thread.join(None if patient else _STOPPING_SECONDS)
            raise
        finally:
            self._left_behind = True

    def _fetch(self) -> None:
        booked: set[Span] = set()
        for number, shard in enumerate(self._shards):
            size = self._downloads.mirror.copied_bytes(self._needs[number] - booked)
            self._book(size + self._output_bytes(shard))
            booked |= self._needs[number]
            wanted, streamed = self._needs[number], self._part.plan.streamed
            if not streamed:
                # A file can be compared with its hash only when all of it is here.
                files = {span.file for span in wanted}
                wanted = {span for span in self._last_use if span.file in files}
            self._downloads.fetch(list(wanted), complete=not streamed)
            with self._changed:
                self._fetched += 1
                self._changed.notify_all()

    def _to_write(self) -> Iterator[Shard]:
        for number, shard in enumerate(self._shards):
            self._wait(lambda: self._fetched > self._written)
            yield shard
            freed = self._drop({s for s in self._needs[number] if self._last_use[s] == number})
            with self._changed:
                self._written += 1
                self._free += freed
                self._changed.notify_all()

    def _upload(self) -> None:
        part, sent, total = self._part, 0, sum(map(self._output_bytes, self._shards))
        for shard in self._shards:
            self._wait(lambda: self._written > self._uploaded)
            path, size = part.output / shard.file, self._output_bytes(shard)
            if self._destinations.hub and not part.is_done(upload_mark(shard)):
                self._emit(
                    Event(
                        stage="publish", message=f"uploading {shard.file}", done=sent, total=total
                    )
                )
                uploaded = self._destinations.upload(path, shard.file)
                if self._left_behind:
                    return
                if uploaded:
                    part.mark_done(upload_mark(shard), uploaded)
                self._emit(
                    Event(
                        stage="publish",
                        message=f"uploaded {shard.file}",
                        done=sent + size,
                        total=total,
                    )
                )
            if part.plan.streamed and part.is_done(upload_mark(shard)):
                part.marks.release(shard.file)
                path.unlink(missing_ok=True)
            sent += size
            with self._changed:
                self._uploaded += 1
                self._free += size
                self._changed.notify_all()

    def _book(self, size: int) -> None:
        with self._changed:
            # With nothing under way, waiting would free nothing.
            self._wait(lambda: size <= self._free or self._uploaded == self._fetched)
            self._free -= size

    def _drop(self, spans: set[Span]) -> int:
        if not self._part.plan.streamed:
            return 0
        size = self._downloads.mirror.copied_bytes(spans)
        self._downloads.mirror.drop(list(spans))
        return size

    def _output_bytes(self, shard: Shard) -> int:
        return sum(self._part.weights[key].output_bytes for key in shard.keys)

    def _wait(self, ready: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure is not None or ready())
            if self._failure is not None:
                raise self._failure

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._downloads.stopped = True
            self._changed.notify_all()

    def _start(self, stage: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                stage()
            except BaseException as error:
                self._fail(error)

        thread = threading.Thread(target=copy_context().run, args=(guarded,), daemon=True)
        thread.start()
        return thread


def _spans(part: Part, shards: Iterable[Shard]) -> list[Span]:
    return [
        span for shard in shards for key in shard.keys for span in part.source.tensors.spans(key)
    ]
