"""Fetching, writing and uploading a job's parts, all three at once."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence

import torch

from bitkiln.job.destinations import Targets
from bitkiln.output.weights import PartWriter
from bitkiln.planning.shards import upload_mark
from bitkiln.records.errors import Interrupted
from bitkiln.records.events import Emit, Event
from bitkiln.records.plan import Part
from bitkiln.records.tensors import Span
from bitkiln.records.wording import human_bytes
from bitkiln.storage.mirror.mirror import Mirror
from bitkiln.storage.repo import Repo
from bitkiln.workspace import Workspace

_STOPPING_SECONDS = 2


class _Stopped(Exception):
    """Ends a transfer whose job has ended."""


class Downloads:
    """Fetches spans of one repo, and reports progress towards `wanted`, which is all of them."""

    def __init__(self, repo: Repo, wanted: Sequence[Span], emit: Emit) -> None:
        assert isinstance(repo, Mirror)
        self.mirror = repo
        self.stopped = False
        self._emit = emit
        self._done, self._total = 0, repo.missing_bytes(wanted)
        self._counting = threading.Lock()

    def fetch(self, spans: Sequence[Span]) -> None:
        self.mirror.fetch(spans, self._count)

    def _count(self, size: int) -> None:
        if self.stopped:
            raise _Stopped
        with self._counting:
            self._done += size
            message = f"{human_bytes(self._done)} of {human_bytes(self._total)}"
            self._emit(Event("fetch", message, self._done, self._total))


def fetch_whole(repo: Repo, spans: Sequence[Span], emit: Emit) -> None:
    Downloads(repo, spans, emit).fetch(spans)


def fetch(space: Workspace, emit: Emit, *, everything: bool) -> None:
    """The adapter, and with `everything` the model too. Otherwise `write_parts` fetches that."""
    if adapter := space.source.adapter:
        fetch_whole(adapter.repo, adapter.spans(), emit)
    if everything:
        fetch_whole(space.repos.model, _spans(space, space.plan.parts), emit)


def write_parts(space: Workspace, device: torch.device, targets: Targets, emit: Emit) -> None:
    _Flow(space, targets, emit).run(PartWriter(space, device))


class _Flow:
    """Three threads, each of which takes the parts in order. The first failure ends them all.

    A streamed part books its source and its output before it is fetched, and each is given back
    when it is deleted. So the disk holds no more than the plan says, however uneven the parts are.
    """

    def __init__(self, space: Workspace, targets: Targets, emit: Emit) -> None:
        self._space, self._targets, self._emit = space, targets, emit
        self._parts = space.plan.parts
        # Measuring reads the source of finished parts too.
        measures = space.plan.measure and not space.has("measure")
        self._needs = [
            {*_spans(space, [part])} if measures or not space.has(part.file) else set()
            for part in self._parts
        ]
        # An untied head may read the embedding's bytes again.
        self._last_use = {span: n for n, spans in enumerate(self._needs) for span in spans}
        self._downloads = Downloads(space.repos.model, list(self._last_use), emit)
        self._free = space.plan.disk_bytes if space.plan.streamed else math.inf
        self._fetched = self._written = self._uploaded = 0
        self._failure: BaseException | None = None
        self._left_behind = False
        self._changed = threading.Condition()

    def run(self, writer: PartWriter) -> None:
        for part in self._parts:
            if self._space.has(part.file):
                self._drop({*_spans(self._space, [part])} - self._last_use.keys())
        threads = [self._start(self._fetch), self._start(self._upload)]
        try:
            self._write(writer)
            self._wait(lambda: self._uploaded == len(self._parts))
        except BaseException as error:
            self._fail(error)
            # The client cannot stop an upload. After a fault it is worth having; whoever cancels
            # should not have to wait for it.
            patient = isinstance(error, Interrupted | OSError)
            for thread in threads:
                thread.join(None if patient else _STOPPING_SECONDS)
            raise
        finally:
            self._left_behind = True

    def _fetch(self) -> None:
        booked: set[Span] = set()
        for number, part in enumerate(self._parts):
            size = self._downloads.mirror.copied_bytes(self._needs[number] - booked)
            self._book(size + self._output_bytes(part))
            booked |= self._needs[number]
            self._downloads.fetch(list(self._needs[number]))
            with self._changed:
                self._fetched += 1
                self._changed.notify_all()

    def _write(self, writer: PartWriter) -> None:
        for number, part in enumerate(self._parts):
            self._wait(lambda: self._fetched > self._written)
            for event in writer.write(part):
                self._emit(event)
            freed = self._drop({s for s in self._needs[number] if self._last_use[s] == number})
            with self._changed:
                self._written += 1
                self._free += freed
                self._changed.notify_all()

    def _upload(self) -> None:
        space, sent, total = self._space, 0, sum(map(self._output_bytes, self._parts))
        for part in self._parts:
            self._wait(lambda: self._written > self._uploaded)
            path, size = space.output / part.file, self._output_bytes(part)
            if self._targets.hub and not space.has(upload_mark(part)):
                self._emit(Event("publish", f"uploading {part.file}", sent, total))
                uploaded = self._targets.upload(path, part.file)
                if self._left_behind:
                    return
                if uploaded:
                    space.remember(upload_mark(part), uploaded)
                self._emit(Event("publish", f"uploaded {part.file}", sent + size, total))
            if space.plan.streamed and space.has(upload_mark(part)):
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
        if not self._space.plan.streamed:
            return 0
        size = self._downloads.mirror.copied_bytes(spans)
        self._downloads.mirror.drop(list(spans))
        return size

    def _output_bytes(self, part: Part) -> int:
        return sum(self._space.weights[key].output_bytes for key in part.keys)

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

        (thread := threading.Thread(target=guarded, daemon=True)).start()
        return thread


def _spans(space: Workspace, parts: Iterable[Part]) -> list[Span]:
    return [span for part in parts for key in part.keys for span in space.source.tensors.spans(key)]
