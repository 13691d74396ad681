"""How long a job will take and how much memory it needs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bitkiln.formats.base import Format
from bitkiln.formats.encoder import CHUNK
from bitkiln.inputs.samples.counts import measuring_cost
from bitkiln.inputs.text.windows import (
    MEASURE_WINDOWS,
    SENSITIVITY_TOKENS,
    WINDOW,
    calibration_count,
)
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.replay import text_blocks
from bitkiln.planning.cost.speed import Speed
from bitkiln.records.plan import Estimate, Weight
from bitkiln.records.tensors import TensorInfo

_LINK_BYTES_PER_SECOND = 100e6
_PROCESS_BYTES = 600e6
_NARROWNESS = 400
_PASSES = 3.5
# Forward twice, and back to a block's input and to its weights.
_WALK_PASSES = 4
_FACTORING_SLOWNESS = 2
# For each weight: multiply-adds, and how much faster than the calibrated method's its search is.
_QUICK_PRODUCTS, _QUICK_SEARCH = 1200, 3.5
_CODEBOOK_PRODUCTS = 15_000
EXPERT_BATCH_VALUES = 1 << 28
"""The most values in the Gram matrices of the experts that a GPU solves at once."""


@dataclass(frozen=True)
class Size:
    """A model's dimensions, from which time and memory are estimated."""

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
    rounded_at_once: int
    rounding: float
    """All weights, each counted by its codec's effort."""
    task_products: float = 0
    """One model's multiply-adds when it is measured on inputs other than text windows."""
    reloaded: float = 0
    """Weights that this loads more than once."""
    in_codebooks: int = 0
    """Weights that are searched in a codebook, whatever the method."""
    more_text: bool = False
    experts: int = 0
    """Of one block."""
    quick: bool = False
    """Whether the job's method is."""

    @property
    def calibration_tokens(self) -> int:
        return calibration_count(self.total, self.more_text, self.quick) * WINDOW

    @property
    def sensitivity_tokens(self) -> int:
        return min(SENSITIVITY_TOKENS, self.calibration_tokens)

    def by(self, method: str) -> "Size":
        return replace(self, quick=method == "quick")

    @classmethod
    def of(cls, weights: Sequence[Weight], format: Format[Any]) -> "Size":
        skeleton, blocks, experts, used = format.source.skeleton, 1, 1, 1
        task_products = reloaded = 0.0
        if isinstance(skeleton, Skeleton):
            blocks, (experts, used) = len(text_blocks(skeleton)), _expert_counts(skeleton)
            task_products, reloaded = measuring_cost(format.source.task, skeleton)
        stored = [weight for weight in weights if weight.action in ("keep", "quantize")]
        matrices = [weight for weight in stored if len(weight.shape) == 2 or weight.role == "stack"]
        linear = [weight for weight in matrices if weight.linear] or matrices
        others = [weight.numel for weight in matrices if not weight.linear]
        largest = max((math.prod(weight.shape[-2:]) for weight in linear), default=0)
        in_chunks = any(format.codec(weight).block for weight in linear[-1:] if weight.codec)
        return cls(
            total=sum(weight.numel for weight in weights),
            quantized=sum(weight.numel for weight in linear),
            active=sum(w.numel * (used / experts if w.expert else 1) for w in linear),
            outside=sum(others),
            head=max(others, default=0),
            block=sum(weight.numel for weight in linear) // max(blocks, 1),
            largest=largest,
            hidden=max((min(weight.shape[-2:]) for weight in linear), default=0),
            widest=max((weight.matrix[1] for weight in linear), default=0),
            rounded_at_once=min(largest, max(4 * CHUNK, largest // 16)) if in_chunks else largest,
            rounding=sum(w.numel * (format.codec(w).effort if w.codec else 1) for w in weights),
            in_codebooks=sum(w.numel for w in linear if w.codec and format.codec(w).in_runs),
            task_products=task_products,
            reloaded=reloaded,
            more_text=format.more_text,
            experts=experts * (experts > 1),
            quick=format.recipe.method == "quick",
        )


@dataclass(frozen=True)
class Work:
    """The inputs of the stages' time estimates."""

    size: Size
    speed: Speed
    measures_text: bool
    fetched: int
    pushed: int
    measures_task: bool = False
    """Whether measuring runs on inputs other than windows of text."""

    @property
    def active(self) -> float:
        # Attention, norms and activations take a larger share of the time in a narrow model.
        return self.size.active * (1 + _NARROWNESS / max(self.size.hidden, 64))

    def fetch_seconds(self) -> float:
        return self.fetched / _LINK_BYTES_PER_SECOND

    def sensitivity_seconds(self) -> float:
        size = self.size
        passes = size.sensitivity_tokens * (_WALK_PASSES * self.active + 3 * size.head)
        sums = 2 * size.quantized * (size.hidden + size.widest) / 2
        return (passes + sums) / self.speed.products + self.speed.start_seconds

    def calibrate_seconds(self) -> float:
        size, speed = self.size.by("calibrated"), self.speed
        passes = _PASSES * size.calibration_tokens * self.active / speed.calibration_products
        passes += self._codebook_seconds()
        return passes + size.quantized / speed.solved + _statistics_products(size) / speed.products

    def quick_pass_seconds(self) -> float:
        return self.size.by("quick").calibration_tokens * self.active / self.speed.products

    def quick_seconds(self) -> float:
        each = _QUICK_PRODUCTS / self.speed.products + 1 / (_QUICK_SEARCH * self.speed.solved)
        return self.quick_pass_seconds() + self.size.quantized * each + self._codebook_seconds()

    def _codebook_seconds(self) -> float:
        return self.size.in_codebooks * _CODEBOOK_PRODUCTS / self.speed.products

    def text_pass_seconds(self) -> float:
        products = MEASURE_WINDOWS * WINDOW * (self.active + 1.5 * self.size.head)
        return products / self.speed.products * self.measures_text

    def quantize_seconds(self) -> float:
        return self.speed.start_seconds + self.size.rounding / self.speed.rounded

    def measure_seconds(self) -> float:
        walk = 2 * self.text_pass_seconds() + self.speed.start_seconds
        size, speed = self.size, self.speed
        products = 2 * size.task_products * self.active / max(size.active, 1)
        task = products / speed.products + size.reloaded / speed.decoded + speed.start_seconds
        return (
            size.quantized / speed.decoded + walk * self.measures_text + task * self.measures_task
        )

    def upload_seconds(self) -> float:
        return self.pushed / _LINK_BYTES_PER_SECOND


Estimator = Callable[[Work], Estimate]


def _expert_counts(skeleton: Skeleton) -> tuple[int, int]:
    """In a block, and of those for one token."""
    config = skeleton.config.get_text_config(decoder=True)

    def first(*names: str) -> int | None:
        values = (getattr(config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value), None)

    experts = first("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts") or 1
    return experts, min(first("num_experts_per_tok", "top_k_experts", "moe_k") or experts, experts)


def _statistics_products(size: Size) -> float:
    """Summing and twice factoring each block's widest Gram matrix, which outgrows its weights."""
    factoring = _FACTORING_SLOWNESS * (size.widest / 3 + size.hidden)
    blocks = size.quantized / max(size.block, 1)
    return blocks * size.widest**2 * (size.calibration_tokens / 2 + factoring)


def rounding_memory(size: Size) -> int:
    return int(_PROCESS_BYTES + 16 * size.rounded_at_once)


def measuring_memory(size: Size) -> int:
    logits = 3 * WINDOW * size.head // max(size.hidden, 1)
    return int(_PROCESS_BYTES + 4 * (2.5 * size.outside + size.block + 3 * size.largest + logits))


def calibrating_memory(size: Size) -> int:
    if size.quick:
        # The hidden states, and the inputs of one block's layers.
        inputs = size.calibration_tokens * (4 * size.hidden + 2 * size.widest)
        return int(_PROCESS_BYTES + 4 * (size.outside + size.block + inputs + 8 * size.largest))
    # Both models' hidden states, and the widest layer's cached input.
    states = size.calibration_tokens * (4 * size.hidden + size.widest)
    solver = 3 * size.widest**2 + 14 * size.largest
    # A narrow model's solver needs little. Its measured peak follows the hidden states instead.
    working = max(solver, 8 * size.calibration_tokens * size.hidden)
    return int(_PROCESS_BYTES + 4 * (size.outside + 2 * size.block + states + working))


def gpu_calibrating_memory(size: Size) -> int:
    """With the solver's tensors for a batch of experts: about ten for each Gram matrix."""
    batch = min(size.experts * size.hidden**2, EXPERT_BATCH_VALUES) * (not size.quick)
    return calibrating_memory(size) + 40 * batch


def checkpoint_bytes(size: Size) -> int:
    """The saved hidden states of a calibration, old and new side by side."""
    streams = 1 if size.quick else 2
    return 2 * streams * TensorInfo((size.calibration_tokens, size.hidden), "F32").nbytes


def sensitivity_memory(size: Size) -> int:
    """Weights and their gradients, the inputs' Gram matrices, and one batch's logits thrice."""
    logits = 6 * WINDOW * size.head // max(size.hidden, 1)
    states = 3 * size.sensitivity_tokens * size.hidden + 32 * WINDOW * size.widest
    block = 3 * size.block + 2 * size.widest**2
    return int(_PROCESS_BYTES + 4 * (size.outside + states + max(size.head + logits, block)))


def block_input_bytes(size: Size) -> int:
    """What the backward walk keeps on disk."""
    blocks = size.quantized // max(size.block, 1) + 3
    return TensorInfo((blocks, size.sensitivity_tokens, size.hidden), "F32").nbytes
