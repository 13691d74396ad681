"""How long a job will take and how much memory it needs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from bitkiln.numerics.matmul import linear
from bitkiln.records.plan import Estimate, Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.steps.windows import CALIBRATION_WINDOWS, MEASURE_WINDOWS, WINDOW

_LINK_BYTES_PER_SECOND = 100e6
_PROCESS_BYTES = 600e6


@dataclass(frozen=True)
class Speed:
    """Per second: fp32 multiply-adds, and weights rounded, decoded and solved for."""

    products: float
    rounded: float
    decoded: float
    solved: float
    start_seconds: float


# An assumption, for half of an RTX PRO 6000: no GPU has been timed.
_GPU = Speed(products=8e12, rounded=5e8, decoded=2e8, solved=5e7, start_seconds=4)


@cache
def _cpu() -> Speed:
    """Matrix products are timed here and now. The rest scale with them, as they did in benchmarks."""
    square = torch.ones(768, 768, dtype=torch.float32, device="cpu")
    times = []
    for _ in range(5):
        start = time.perf_counter()
        linear(square, square)
        times.append(time.perf_counter() - start)
    products = 768**3 / min(times)
    pace = min(products / 1e11, 4) ** 0.5
    return Speed(0.75 * products, 5e8 * pace, 8e7 * pace, 5e6 * pace, start_seconds=1.5)


@dataclass(frozen=True)
class Size:
    """The counts that costs follow."""

    total: int
    quantized: int
    active: float
    """Weights of the blocks that one token passes through."""
    outside: int
    """Weights outside the blocks, which stay in memory during a walk."""
    head: int
    block: int
    largest: int
    hidden: int
    widest: int

    @classmethod
    def of(cls, weights: Sequence[Weight], blocks: int, expert_share: float) -> "Size":
        matrices = [w for w in weights if len(w.shape) == 2 and w.action in ("keep", "quantize")]
        linear = [weight for weight in matrices if weight.linear] or matrices
        others = [weight.numel for weight in matrices if not weight.linear]
        return cls(
            total=sum(weight.numel for weight in weights),
            quantized=sum(weight.numel for weight in linear),
            active=sum(w.numel * (expert_share if w.expert else 1) for w in linear),
            outside=sum(others),
            head=max(others, default=0),
            block=sum(weight.numel for weight in linear) // max(blocks, 1),
            largest=max((weight.numel for weight in linear), default=0),
            hidden=max((min(weight.shape) for weight in linear), default=0),
            widest=max((weight.matrix[1] for weight in linear), default=0),
        )


def estimate(size: Size, device: str, text: bool, fetched: int, pushed: int) -> Estimate:
    speed = _GPU if device == "cuda" else _cpu()
    block_pass = size.active / speed.products
    measure = size.quantized / speed.decoded
    if text:
        products = 2 * MEASURE_WINDOWS * WINDOW * (1.15 * size.active + 1.5 * size.head)
        measure += products / speed.products + speed.start_seconds
    return Estimate(
        fetch=fetched / _LINK_BYTES_PER_SECOND,
        calibrate=6 * CALIBRATION_WINDOWS * WINDOW * block_pass + size.quantized / speed.solved,
        quantize=speed.start_seconds + size.total / speed.rounded,
        measure=measure,
        publish=pushed / _LINK_BYTES_PER_SECOND,
    )


def rounding_memory(size: Size) -> int:
    return int(_PROCESS_BYTES + 16 * size.largest)


def measuring_memory(size: Size) -> int:
    logits = 3 * WINDOW * size.head // max(size.hidden, 1)
    return int(_PROCESS_BYTES + 4 * (2.5 * size.outside + size.block + 3 * size.largest + logits))


def calibrating_memory(size: Size) -> int:
    trails = 2 * CALIBRATION_WINDOWS * WINDOW * size.hidden
    solver = 3 * size.widest**2 + 14 * size.largest
    return int(_PROCESS_BYTES + 4 * (size.outside + 2 * size.block + trails + solver))


def checkpoint_bytes(size: Size) -> int:
    """The saved hidden states of a calibration, old and new side by side."""
    return 4 * TensorInfo((CALIBRATION_WINDOWS, WINDOW, size.hidden), "F32").nbytes
