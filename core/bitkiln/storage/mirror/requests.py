"""Merging byte ranges into few requests, and running those in parallel."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context

from bitkiln.storage.mirror.pieces import Extent, Pieces

CONNECTIONS = 4
LARGEST_PIECE = 1 << 26
_SMALLEST_REQUEST = 1 << 23
_SHARED_PIECE = 1 << 20
_SPANS_A_PIECE = 64
_CHEAPER_THAN_A_REQUEST = 1 << 16

Progress = Callable[[int], None]


def plan_requests(gaps: Sequence[Extent], *, one_pass: bool) -> list[list[Extent]]:
    """The pieces that each request fills. `one_pass` is for a server without ranges."""
    share = sum(gap.size for gap in gaps) // CONNECTIONS + 1
    largest = min(max(share, _SMALLEST_REQUEST), LARGEST_PIECE)
    requests: list[list[Extent]] = []
    for piece in _cut_into_pieces(gaps, largest):
        last = requests[-1] if requests else None
        near = last and piece.start - last[-1].end <= _CHEAPER_THAN_A_REQUEST
        if last and (one_pass or (near and piece.end - last[0].start <= largest)):
            last.append(piece)
        else:
            requests.append([piece])
    return requests


def _cut_into_pieces(gaps: Iterable[Extent], largest: int) -> list[Extent]:
    """Pieces end where spans do, and only small spans share one, so dropping copies little."""
    pieces: list[Extent] = []
    sharing = 0
    for gap in gaps:
        follows = pieces and pieces[-1].end == gap.start and sharing < _SPANS_A_PIECE
        if follows and gap.end - pieces[-1].start <= min(_SHARED_PIECE, largest):
            pieces[-1] = Extent(pieces[-1].start, gap.end)
            sharing += 1
        else:
            starts = range(gap.start, gap.end, largest)
            pieces += [Extent(start, min(start + largest, gap.end)) for start in starts]
            sharing = 1
    return pieces


def store(
    chunks: Generator[bytes, None, None], request: list[Extent], into: Pieces, progress: Progress
) -> None:
    """Write the pieces of a stream that runs from the first one's start to the last one's end."""
    at, held = request[0].start, memoryview(b"")
    with closing(chunks):
        for piece in request:
            with into.adding(piece) as stream:
                while at < piece.end:
                    held = held or memoryview(next(chunks))
                    taken, held = held[: piece.end - at], held[piece.end - at :]
                    wanted = taken[max(piece.start - at, 0) :]
                    stream.write(wanted)
                    at += len(taken)
                    progress(len(wanted))
        # Only a response that was read to its end leaves its connection open.
        next(chunks, None)


class _Abandoned(Exception):
    """Another transfer failed first."""


def run_together(transfers: Sequence[Callable[[Progress], object]], progress: Progress) -> None:
    """Raises the first failure, once every thread has stopped writing."""
    failures: list[BaseException] = []
    lock, context = threading.Lock(), copy_context()

    def report(count: int) -> None:
        with lock:
            if failures:
                raise _Abandoned
            progress(count)

    def run(transfer: Callable[[Progress], object]) -> None:
        try:
            if not failures:
                context.copy().run(transfer, report)
        except BaseException as error:
            failures.append(error)

    with ThreadPoolExecutor(CONNECTIONS, "fetch") as pool:
        try:
            list(pool.map(run, transfers))
        except BaseException as error:
            failures.insert(0, error)
    if failures:
        raise failures[0]
