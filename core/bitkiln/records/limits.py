"""Bounds on what a request may cost. The owner sets each with BITKILN_<NAME>."""

import math
import os
from dataclasses import dataclass, fields

from bitkiln.records.errors import BitkilnError

MB = 10**6
GB = 10**9
DAILY_GPU_SECONDS = {"signed out": 120, "on a free account": 300, "with PRO": 2400}
"""ZeroGPU's quota, by the visitor's account."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_header_mb: float = 64
    max_config_mb: float = 8
    max_side_files_mb: float = 1000
    max_side_files: float = 500
    max_tensors: float = 500_000
    max_layers: float = 1000
    max_calibration_mb: float = 50
    # Zero means as much as the machine has.
    max_disk_gb: float = 0
    max_memory_gb: float = 0
    # These two apply only to a hosted app.
    max_job_hours: float = 3
    max_queue: float = 8
    # These apply to the app, hosted or not.
    max_jobs: float = 1
    gpu_slice_seconds: float = 75
    keep_work_hours: float = 72
    # These apply to inputs in every interface.
    max_old_pickle_gb: float = 16
    max_calibration_rows: float = 2_000_000
    max_keep_patterns: float = 10_000
    # `auto` takes calibrated if that fits in this time, or else quick. With zero it takes neither.
    auto_method_minutes: float = 10
    max_media_mb: float = 500
    # Zero means all of the GPU's memory.
    max_gpu_memory_gb: float = 0
    # A stage asks ZeroGPU only if that saves this much time.
    gpu_least_saving_seconds: float = 30
    # For all paused and interrupted jobs together. Zero is half of the disk that a job may use.
    max_kept_work_gb: float = 0

    def check(self, name: str, value: float, what: str) -> None:
        """Refuse `value` above the limit `name`. `what` states the fact, value included."""
        limit = getattr(self, name)
        if limit and value > limit:
            unit = {"mb": " MB", "gb": " GB", "hours": " hours"}.get(name.rpartition("_")[2], "")
            raise BitkilnError(
                f"{what}, and the limit here is {limit:,g}{unit}. If that is no mistake, "
                f"run bitkiln with a higher {variable(name)}."
            )


def variable(name: str) -> str:
    return f"BITKILN_{name.upper()}"


def limits() -> Limits:
    """The limits as the environment sets them now."""
    values = {}
    for field in fields(Limits):
        if text := os.environ.get(variable(field.name), "").strip():
            try:
                value = float(text)
            except ValueError:
                value = math.nan
            if not 0 <= value < math.inf:
                raise BitkilnError(f"{variable(field.name)} is {text!r}. Set it to a number.")
            values[field.name] = value
    return Limits(**values)
