"""The one function that runs on ZeroGPU, and the loop that drives it."""

import math
import re
import sys
import threading
import traceback
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import gradio as gr
import spaces

from bitkiln.records.errors import BitkilnError, GpuFailed, redact
from bitkiln.records.events import Emit, Event
from bitkiln.records.limits import limits
from bitkiln_ui.jobs.messages import GpuWanted, SliceEnded

_SHORTEST_SECONDS = 20
_START_UP_SECONDS = 10
# A worker that passes its duration is killed, so it aims for this share of it.
_WORKING_SHARE = 0.7
_TOO_LITTLE_LEFT = re.compile(r"(\d+)s requested vs\. (\d+)s left")


def slice_seconds(estimate: float) -> float:
    """What to ask the scheduler for. A short request needs less quota and waits less."""
    wanted = max(_SHORTEST_SECONDS, _START_UP_SECONDS + 2 * estimate)
    return min(wanted, limits().gpu_slice_seconds or math.inf)


def _duration(folder: Path, duration: int, seconds: float) -> int:
    return duration


@spaces.GPU(duration=_duration)  # type: ignore[untyped-decorator]
def gpu_slice(
    folder: Path, duration: int, seconds: float
) -> Generator[Event | SliceEnded, None, None]:
    """Ask the scheduler for `duration`, which it scales to the `seconds` that it grants.

    Errors are yielded, because `spaces` drops the message of an exception.
    """
    try:
        import torch

        from bitkiln.job.stages import advance

        device = "cuda" if torch.cuda.is_available() else "cpu"
        yield from advance(folder, device, _WORKING_SHARE * seconds)
    except GpuFailed as failure:
        _failure(failure)
        yield SliceEnded(str(failure))
    except BitkilnError as error:
        yield SliceEnded(error=error)
    except Exception as error:
        yield SliceEnded(_failure(error))
    else:
        yield SliceEnded()


def run_on_gpu(wanted: GpuWanted, emit: Emit, stop: threading.Event) -> SliceEnded:
    """Call it in a request's context, which tells the scheduler whose quota pays."""
    duration = seconds = math.ceil(slice_seconds(wanted.need.seconds))
    while True:
        try:
            return _run_slice(gpu_slice(wanted.folder, duration, seconds), emit, stop)
        except gr.Error as error:
            reason = " ".join(re.sub(r"<[^>]*>", "", error.message).split()).rstrip(".")
            refusal = SliceEnded(f"{error.title}: {reason}.")
        except Exception as error:
            return SliceEnded(_failure(error))
        if not (found := _TOO_LITTLE_LEFT.search(reason)):
            return refusal
        # Only a refusal tells what is left, and by how much `spaces` multiplies a duration.
        requested, seconds = map(int, found.groups())
        if not _START_UP_SECONDS + wanted.need.step_seconds <= seconds < requested or stop.is_set():
            return refusal
        duration = duration * seconds // requested


def _run_slice(
    steps: Generator[Event | SliceEnded, None, None], emit: Emit, stop: threading.Event
) -> SliceEnded:
    ended = SliceEnded("The GPU worker ended without a result.")
    with closing(steps):
        for step in steps:
            if stop.is_set():
                break
            if isinstance(step, Event):
                emit(step)
            else:
                ended = step
    return ended


def _failure(error: Exception) -> str:
    print(redact(traceback.format_exc()), file=sys.stderr, flush=True)
    return f"The GPU could not be used ({type(error).__name__})."
