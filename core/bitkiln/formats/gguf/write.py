"""GGUF as an output: its tensor types, and which values each can hold.

Nothing here knows a model. Another type is a line in `BLOCK_TYPES` and one in `records.types`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from bitkiln.formats.base import kept
from bitkiln.formats.gguf.codecs import BlockType
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.records.plan import Weight
from bitkiln.records.tensors import TensorInfo

WIDE = "F32"
_HALF = torch.finfo(torch.float16)
# A scale this small is stored with only four significant bits.
_SMALLEST_SCALE = 2**-20


class Blocks(Protocol):
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def shifted(self) -> bool: ...
    def encode(self, values: Tensor) -> Tensor: ...


BLOCK_TYPES: dict[str, Blocks] = {
    "Q8_0": BlockType(8),
    "Q5_1": BlockType(5, shifted=True),
    "Q5_0": BlockType(5),
    "Q4_1": BlockType(4, shifted=True),
    "Q4_0": BlockType(4),
}


@dataclass(frozen=True)
class Gguf:
    """Types go by ggml's names here. `kind` is that of the quantized weights."""

    kind: str

    @classmethod
    def of(cls, type_name: str) -> "Gguf":
        return cls(type_name.upper())

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        """Give each weight its block size or a reason to stay dense, and its size in the file."""
        return [self._sized(self._assigned(weight)) for weight in weights]

    def kind_of(self, weight: Weight) -> str:
        """As planned. A tensor whose values turn out not to fit is written as `WIDE`."""
        return self.kind if weight.action == "quantize" else weight.dtype

    def notes(self) -> list[str]:
        if not BLOCK_TYPES[self.kind].shifted:
            return []
        exact = ", ".join(name.lower() for name, kind in BLOCK_TYPES.items() if not kind.shifted)
        return [
            f"{self.kind.lower()} has no exact zero, so the zeros of a pruned model become small "
            f"values. These types keep them: {exact}."
        ]

    def _assigned(self, weight: Weight) -> Weight:
        size = BLOCK_TYPES[self.kind].size
        if weight.action == "quantize":
            if weight.shape[-1] % size == 0:
                return replace(weight, group=size)
            weight = kept(weight, f"its width is no multiple of {size}")
        # diffusers takes a BF16 tensor for a quantized one, and crashes on it.
        wide = weight.dtype == WIDE or len(weight.shape) < 2
        return replace(weight, dtype=WIDE if wide else "F16")

    def _sized(self, weight: Weight) -> Weight:
        if weight.action == "drop":
            return weight
        return replace(weight, output_bytes=layout(weight.shape, self.kind_of(weight)).nbytes)


def layout(shape: tuple[int, ...], kind: str) -> TensorInfo:
    """How values of this shape are stored: quantized ones as rows of bytes."""
    if blocks := BLOCK_TYPES.get(kind):
        return TensorInfo((*shape[:-1], shape[-1] // blocks.size * blocks.nbytes), "U8")
    return TensorInfo(shape, kind)


def encode(values: Tensor, kind: str) -> Tensor:
    blocks = BLOCK_TYPES.get(kind)
    return blocks.encode(values) if blocks else values.to(TORCH_DTYPES[kind])


def holds(kind: str, peak: float) -> bool:
    """Whether a tensor whose largest magnitude is `peak` survives as this type."""
    if kind == WIDE or peak == 0:
        return True
    if blocks := BLOCK_TYPES.get(kind):
        # Loaders multiply scale and code in fp16, and that product may span twice the peak.
        return _SMALLEST_SCALE * abs(blocks.steps) <= peak <= 0.49 * _HALF.max
    return _HALF.smallest_normal <= peak <= _HALF.max
