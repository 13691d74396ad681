"""What a file header says about a tensor."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

# Dtypes are known by their safetensors names.
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}
FLOATS = ("BF16", "F16", "F32", "F64")
FROM_RECIPE = {"bf16": "BF16", "fp16": "F16", "fp32": "F32", "uint8": "U8"}
TO_RECIPE = {stored: name for name, stored in FROM_RECIPE.items()}
CONFIG_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "U8": "uint8"}


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Span:
    """A run of bytes in one of a repo's files."""

    file: str
    start: int
    size: int


def commonest_dtype(infos: Iterable[TensorInfo]) -> str | None:
    """The float dtype of most weights, with fp64 counted as fp32."""
    counts: Counter[str] = Counter()
    for info in infos:
        if info.dtype in FLOATS:
            counts["F32" if info.dtype == "F64" else info.dtype] += info.numel
    return max(counts, key=counts.__getitem__, default=None)
