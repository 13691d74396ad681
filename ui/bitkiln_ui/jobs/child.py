"""The entry point of a job's process."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from bitkiln.records.advice import Message, Option
from bitkiln.records.errors import BitkilnError, redact
from bitkiln_ui.jobs.messages import Line, Order, Outcome, Started

OUT_OF_MEMORY = Message(
    "The job ran out of memory. Try a smaller model, a larger machine or ",
    Option("method", "nearest"),
    ".",
)
_SHORTEST_TOKEN = 8


def work(order: Order, pipe: Connection, scratch: Path | None, checks: bool) -> None:
    _yield_to_server()
    if scratch:
        os.environ["BITKILN_WORK_DIR"] = str(scratch)
    line = Line(pipe, checks)
    # Blanking a mistyped one-letter token would shred the message.
    token = order.token if len(order.token or "") >= _SHORTEST_TOKEN else None
    try:
        import torch

        from bitkiln.planning.cost.resources import memory_budget

        # torch remakes its thread pool after a fork, and fails if two threads set that off at once.
        torch.set_num_threads(torch.get_num_threads())
        line.send(Started(memory_budget()))
        result = order.task(line)
        line.send(result if isinstance(result, Outcome) else Outcome(result))
    except BitkilnError as error:
        line.send(Outcome.of(error, token))
    except Exception as error:
        print(redact(traceback.format_exc(), token), file=sys.stderr, flush=True)
        line.send(Outcome(error=_unexpected(error)))


def _unexpected(error: Exception) -> str:
    phrases = ("out of memory", "can't allocate memory")
    if isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases):
        return OUT_OF_MEMORY
    return (
        f"bitkiln failed unexpectedly ({type(error).__name__}). Try again; the server's log has "
        "the details for a bug report."
    )


def _yield_to_server() -> None:
    """Leave Ctrl-C to the server, end when it ends, and be the first to go if memory runs out."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_server, daemon=True).start()
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _end_with_server() -> None:
    if server := multiprocessing.parent_process():
        server.join()
        os._exit(1)
