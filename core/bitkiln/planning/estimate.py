"""How long a job will take and how much memory it needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from bitkiln.planning.speed import speed_of
from bitkiln.records.plan import Estimate, Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.text.windows import MEASURE_WINDOWS, WINDOW, calibration_count

_LINK_BYTES_PER_SECOND = 100e6
_PROCESS_BYTES = 600e6
_NARROWNESS = 400
_PASSES = 5
_FACTORING_SLOWNESS = 6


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

    @property
    def calibration_tokens(self) -> int:
        return calibration_count(self.total) * WINDOW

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
    speed = speed_of(device)
    # Attention, norms and activations take a larger share of the time in a narrow model.
    active = size.active * (1 + _NARROWNESS / max(size.hidden, 64))
    passes = _PASSES * size.calibration_tokens * active / speed.coarse_products
    solving = size.quantized / speed.solved + _statistics_products(size) / speed.products
    measure = size.quantized / speed.decoded
    if text:
        products = 2 * MEASURE_WINDOWS * WINDOW * (active + 1.5 * size.head)
        measure += products / speed.products + speed.start_seconds
    return Estimate(
        fetch=fetched / _LINK_BYTES_PER_SECOND,
        calibrate=passes + solving,
        quantize=speed.start_seconds + size.total / speed.rounded,
        measure=measure,
        publish=pushed / _LINK_BYTES_PER_SECOND,
    )


def _statistics_products(size: Size) -> float:
    """Summing and twice factoring each block's widest Gram matrix, which outgrows its weights."""
    factoring = _FACTORING_SLOWNESS * (size.widest / 3 + size.hidden)
    blocks = size.quantized / max(size.block, 1)
    return blocks * size.widest**2 * (size.calibration_tokens / 2 + factoring)


def rounding_memory(size: Size) -> int:
    return int(_PROCESS_BYTES + 16 * size.largest)


def measuring_memory(size: Size) -> int:
    logits = 3 * WINDOW * size.head // max(size.hidden, 1)
    return int(_PROCESS_BYTES + 4 * (2.5 * size.outside + size.block + 3 * size.largest + logits))


def calibrating_memory(size: Size) -> int:
    trails = 4 * size.calibration_tokens * size.hidden
    solver = 3 * size.widest**2 + 14 * size.largest
    # A narrow model's solver needs little. Its measured peak follows the trails instead.
    working = max(solver, 2 * trails)
    return int(_PROCESS_BYTES + 4 * (size.outside + 2 * size.block + trails + working))


def checkpoint_bytes(size: Size) -> int:
    """The saved hidden states of a calibration, old and new side by side."""
    return 4 * TensorInfo((size.calibration_tokens, size.hidden), "F32").nbytes
