"""Fetching, writing and uploading a job's parts, all three at once."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from bitkiln.records.events import Emit, Event
from bitkiln.records.plan import Part
from bitkiln.records.tensors import Span
from bitkiln.records.units import human_bytes
from bitkiln.steps.quantize import PartWriter
from bitkiln.steps.workspace import Workspace
from bitkiln.storage.hub_target import HubTarget
from bitkiln.storage.mirror import Mirror
from bitkiln.storage.repo import Repo


class _Stopped(Exception):
    """Ends a download whose job has ended."""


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


def write_parts(space: Workspace, device: torch.device, hub: HubTarget | None, emit: Emit) -> None:
    parts = [part for part in space.plan.parts if not space.has(part.file)]
    downloads = Downloads(space.repos.model, _spans(space, parts), emit)
    writer = PartWriter(space, device)
    fetcher, uploader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
    fetches: list[Future[None]] = []
    try:
        finished = [part for part in space.plan.parts if space.has(part.file)]
        for part in finished:
            _release(space, downloads.mirror, part, parts)
        uploads = [uploader.submit(_upload, space, hub, part, emit) for part in finished]
        for number, part in enumerate(parts):
            # One part ahead and one behind, which is what the plan's disk figure allows for.
            for coming in parts[len(fetches) : number + 2]:
                fetches.append(fetcher.submit(downloads.fetch, _spans(space, [coming])))
            fetches[number].result()
            for upload in uploads[:-1] if space.plan.streamed else filter(Future.done, uploads):
                upload.result()
            for event in writer.write(part):
                emit(event)
            _release(space, downloads.mirror, part, parts[number + 1 :])
            uploads.append(uploader.submit(_upload, space, hub, part, emit))
        for upload in uploads:
            upload.result()
    finally:
        downloads.stopped = True
        fetcher.shutdown(cancel_futures=True)
        uploader.shutdown(cancel_futures=True)


def _spans(space: Workspace, parts: Iterable[Part]) -> list[Span]:
    return [span for part in parts for key in part.keys for span in space.source.tensors.spans(key)]


def _release(space: Workspace, mirror: Mirror, part: Part, later: Sequence[Part]) -> None:
    if space.plan.streamed:
        # An untied head may read the embedding's bytes again.
        mirror.drop(list({*_spans(space, [part])} - {*_spans(space, later)}))


def _upload(space: Workspace, hub: HubTarget | None, part: Part, emit: Emit) -> None:
    path, mark = space.output / part.file, f"uploaded-{part.file}"
    if not hub:
        return
    if not space.has(mark):
        number, count = space.plan.parts.index(part), len(space.plan.parts)
        emit(Event("publish", f"uploading {part.file}", number, count))
        if uploaded := hub.upload(path, part.file):
            space.remember(mark, uploaded)
    if space.plan.streamed and space.has(mark):
        path.unlink(missing_ok=True)
