"""How fast a device is at each kind of work."""

import time
from dataclasses import dataclass
from functools import cache

import torch

from bitkiln.numerics.matmul import fast_at_bf16, linear


@dataclass(frozen=True)
class Speed:
    """Per second: multiply-adds in fp32 and when calibrating; weights rounded, decoded, solved."""

    products: float
    calibration_products: float
    rounded: float
    decoded: float
    solved: float
    start_seconds: float


# An assumption, for half of an RTX PRO 6000: no GPU has been timed.
_GPU = Speed(8e12, 1.5e13, rounded=5e8, decoded=2e8, solved=5e7, start_seconds=4)
_REFERENCE_PRODUCTS = 1e11
_BF16_GAIN = 1.2


def speed_of(device: str) -> Speed:
    return _GPU if device == "cuda" else _cpu()


@cache
def _cpu() -> Speed:
    """Matrix products are timed here and now. The other speeds are scaled from benchmarks."""
    products = _one_thread_products() * torch.get_num_threads() ** 0.85
    pace = min(products / _REFERENCE_PRODUCTS, 4) ** 0.5
    coarse = products * (_BF16_GAIN if fast_at_bf16(torch.device("cpu")) else 1)
    return Speed(products, coarse, 5e8 * pace, 8e7 * pace, 5e6 * pace, start_seconds=4)


def _one_thread_products() -> float:
    # Thread CPU time, so that other load on the machine does not change the plan.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        square = torch.ones(512, 512, dtype=torch.float32, device="cpu")
        linear(square, square)
        start, count = time.thread_time(), 0
        while (spent := time.thread_time() - start) < 0.02:
            linear(square, square)
            count += 1
    finally:
        torch.set_num_threads(threads)
    return count * 512**3 / spent
