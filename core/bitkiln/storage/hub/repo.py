"""A Hub repo at one commit, read by HTTP range requests."""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import get_session, hf_raise_for_status
from huggingface_hub.utils.tqdm import tqdm

from bitkiln.compat.huggingface_hub import httpx
from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import Span
from bitkiln.storage.disk import find_whole
from bitkiln.storage.hub.calls import Attempts, BadReply, call, client, headers, timeout
from bitkiln.storage.hub.hashes import file_matches, matches, mismatch
from bitkiln.storage.hub.listing import cache_folder, list_source, page_of
from bitkiln.storage.repo import Repo, read_exactly

_SMALL_READ = 1 << 23
_MEMO_BYTES = 1 << 25
_HEARTBEAT_SECONDS = 0.25
_WORTH_RESUMING = 1 << 16


class HubRepo(Repo):
    """Never share one between requests: it holds a token, and bytes that were read with it."""

    ignores_ranges = False
    """Set once the server has answered a range request with the whole file."""

    def __init__(
        self, repo_id: str, access: Access, revision: str | None = None, *, dataset: bool = False
    ) -> None:
        self._access = access
        self._kind = "dataset" if dataset else "model"
        listing = list_source(repo_id, self._kind, revision, access)
        self.name, self.commit = listing.name, listing.commit
        self.restricted, self.files = listing.restricted, listing.files
        self.hashes = listing.hashes
        # The cache files a repo under the id that was typed, which may be an old one.
        ids = () if access.hosted else dict.fromkeys((self.name, repo_id))
        self.snapshots = [cache_folder(i, self._kind) / "snapshots" / self.commit for i in ids]
        self._memo = _Memo()
        self._checked: set[Path] = set()

    def version_of(self, file: str) -> str:
        return self.hashes.get(file, self.commit)

    def cached(self, file: str) -> Path | None:
        return find_whole(self.snapshots, file, self.files[file])

    def checked(self, file: str) -> Path | None:
        """The cached file if it matches the Hub's hash. A file that does not match is deleted."""
        while (path := self.cached(file)) and path not in self._checked and file in self.hashes:
            snapshot = next(folder for folder in self.snapshots if folder / file == path)
            if file_matches(self.hashes[file], path, snapshot.parents[1] / ".bitkiln-checked"):
                self._checked.add(path)
                continue
            with suppress(OSError):
                path.resolve().unlink()
                path.unlink(missing_ok=True)
            if path.exists():
                raise BitkilnError(
                    f"{file} of {self.name} is damaged in the Hub cache, and cannot be deleted. "
                    "Delete it, or point HF_HOME at a folder that you can write to."
                )
        return path

    def read_into(self, file: str, start: int, buffer: memoryview) -> None:
        """A whole file is checked against the Hub's hash. The Hub has none for a range."""
        span, whole = Span(file, start, len(buffer)), len(buffer) == self.files[file]
        if path := self.checked(file) if whole else self.cached(file):
            read_exactly(path, start, buffer)
        elif (known := self._memo.get(span)) is not None:
            buffer[:] = known
        else:
            self._fill(span, buffer, self.hashes.get(file) if whole else None)
            if span.size <= _SMALL_READ:
                self._memo.put(span, bytes(buffer))

    def _fill(self, span: Span, buffer: memoryview, expected: str | None) -> None:
        for _ in range(2):
            filled = 0
            for chunk in self.stream(span):
                buffer[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
            if not expected or matches(expected, span.size, [buffer]):
                return
        raise mismatch(span.file, self.name)

    def stream(self, span: Span) -> Generator[bytes, None, None]:
        """The span's bytes in order. Empty chunks come while it waits, so a caller can stop."""
        at, end = span.start, span.start + span.size
        if end > self.files[span.file]:
            raise BitkilnError(f"{span.file} in {self.name} is truncated. Use another revision.")
        attempts = Attempts(f"download {span.file} from {self.name}", self._access.token)
        while at < end:
            began = at
            with attempts.attempt(), closing(self._request(span.file, at, end)) as response:
                for chunk in self._body(response, span.file, at, end):
                    at += len(chunk)
                    yield chunk
            if at - began >= _WORTH_RESUMING:
                attempts.progressed()
            if at < end:
                yield from _wait(attempts.pause())

    def local_path(self, file: str) -> Path:
        return self.download(file, lambda count: None)

    def download(self, file: str, progress: Callable[[int], None]) -> Path:
        """The file in the user's own cache. `progress` may raise to stop the download."""
        if not self.snapshots:
            return super().local_path(file)
        meter = _Meter(progress)
        for _ in range(2):
            if path := self.checked(file):
                return path
            self._download(file, meter)
        if path := self.checked(file):
            return path
        raise mismatch(file, self.name)

    def _download(self, file: str, meter: "_Meter") -> None:
        damaged = (self.snapshots[0] / file).exists()

        def attempt() -> str:
            return client(self._access.token).hf_hub_download(
                self.name,
                file,
                repo_type=self._kind,
                revision=self.commit,
                force_download=damaged,
                tqdm_class=meter.bar(),
            )

        try:
            call(f"download {file} from {self.name}", self._access.token, attempt)
            meter.reach(self.files[file])
        except _Stopped as stopped:
            raise stopped.args[0] from None
        except OSError as error:
            raise BitkilnError(
                f"{file} cannot be saved in the Hub cache: {error.strerror or error}. "
                "Point HF_HOME at a folder that you can write to."
            ) from None

    def _request(self, file: str, start: int, end: int) -> httpx.Response:
        url = f"{page_of(self.name, self._kind)}/resolve/{self.commit}/{quote(file)}"
        part = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        session, sent = get_session(), headers(self._access.token) | part
        request = session.build_request("GET", url, headers=sent, timeout=timeout())
        # The session drops Authorization when a redirect leaves the Hub's origin.
        return session.send(request, stream=True, follow_redirects=True)

    def _body(self, response: httpx.Response, file: str, start: int, end: int) -> Iterator[bytes]:
        if response.is_error:
            response.read()
            hf_raise_for_status(response)
        at, last = self._extent(response, self.files[file])
        if at > start:
            raise BadReply("another range came than was asked for")
        if response.status_code == 200 and (start, end) != (at, last):
            self.ignores_ranges = True
        for chunk in response.iter_bytes():
            yield chunk[max(start - at, 0) : max(min(end, last) - at, 0)]
            at += len(chunk)
            # Only an oversized body is cut off. Reading to the end keeps the connection open.
            if at >= end and last > end:
                return
        if min(at, last) < end:
            raise BadReply("the reply ended early")

    @staticmethod
    def _extent(response: httpx.Response, size: int) -> tuple[int, int]:
        """Which bytes of the file the body holds."""
        said = response.headers
        found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", said.get("Content-Range", ""))
        if response.status_code == 206 and found and found[3] in (str(size), "*"):
            first, last = int(found[1]), int(found[2]) + 1
        elif response.status_code == 200 and not found:
            first, last = 0, size
        else:
            raise BadReply("the reply does not match the file")
        length = said.get("Content-Length")
        if "Content-Encoding" not in said and length not in (None, str(last - first)):
            raise BadReply("the reply does not match the file")
        return first, last


def _wait(seconds: float) -> Iterator[bytes]:
    while seconds > 0:
        time.sleep(min(seconds, _HEARTBEAT_SECONDS))
        seconds -= _HEARTBEAT_SECONDS
        yield b""


class _Memo:
    """The latest small reads, within a fixed amount of memory."""

    def __init__(self) -> None:
        self._reads: OrderedDict[Span, bytes] = OrderedDict()
        self._held = 0
        self._lock = threading.Lock()

    def get(self, span: Span) -> bytes | None:
        with self._lock:
            if span in self._reads:
                self._reads.move_to_end(span)
            return self._reads.get(span)

    def put(self, span: Span, data: bytes) -> None:
        with self._lock:
            self._held += len(data) - len(self._reads.get(span, b""))
            self._reads[span] = data
            while self._held > _MEMO_BYTES:
                self._held -= len(self._reads.popitem(last=False)[1])


class _Stopped(BaseException):
    """Carries the caller's own exception past every handler that would retry."""


class _Meter:
    """Turns the client's progress bar into increments that count no byte twice."""

    def __init__(self, progress: Callable[[int], None]) -> None:
        self._progress = progress
        self._reported = 0

    def reach(self, position: int) -> None:
        step = max(position - self._reported, 0)
        self._reported += step
        try:
            self._progress(step)
        except Exception as error:
            raise _Stopped(error) from None

    def bar(self) -> type[tqdm]:
        reach = self.reach

        class Bar(tqdm):
            def __init__(self, **options: Any) -> None:
                super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]
                # A xet download opens a second bar, for compressed bytes.
                self._counts = not (options.get("name") or "").endswith(".transfer")
                self._position = options.get("initial", 0)

            def update(self, n: float | None = 1) -> None:
                self._position += int(n or 0)
                if self._counts:
                    reach(self._position)

        return Bar
