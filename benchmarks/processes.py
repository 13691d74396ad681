"""Timing a whole process, and the peak resident memory of it and all its children."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

BITKILN = [sys.executable, "-m", "bitkiln_ui"]


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    stdout: str
    stderr: str
    status: int
    cpu_seconds: float

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.peak_bytes / 1e9:.2f} GB"


def run(command, env=None, check=True):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, cpu, peak = time.perf_counter(), _children_cpu(), 0
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env)
        watched = psutil.Process(process.pid)
        with ThreadPoolExecutor(1) as pool:
            # Waiting with a timeout would poll, and see the end up to 50 ms late.
            ended = pool.submit(process.wait)
            while not ended.done():
                with suppress(psutil.Error, OSError):
                    peak = max(peak, peak_of(watched))
                wait([ended], 0.1)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        result = Run(
            seconds, peak, out.read(), err.read(), process.returncode, _children_cpu() - cpu
        )
    if check and result.status:
        raise SystemExit(f"{' '.join(words)} failed:\n{result.stderr[-3000:]}")
    return result


def peak_of(process):
    return sum(map(_peak, [process, *process.children(recursive=True)]))


def _children_cpu():
    return os.times().children_user + os.times().children_system


def _peak(process):
    """On Linux the kernel's own high-water mark, which misses no spike between samples."""
    if sys.platform == "linux":
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return process.memory_info().rss


def machine():
    name = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if "model name" in line)
    return f"{name}, {os.cpu_count()} cores"
