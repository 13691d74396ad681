"""Splitting a model that is too large for one file on the Hub."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bitkiln.records.file_names import gguf_parts
from bitkiln.records.limits import GB
from bitkiln.records.plan import Shard, Weight

# Ollama needs one file, so a model stays whole for as long as the Hub takes it, with its header.
LARGEST_FILE = 499 * GB
# The Hub's plain downloads stop at 50 GB.
LARGEST_PART = 49 * GB
NOTE = (
    "The Hub takes no file over 500 GB, so this one is split into parts. llama.cpp loads them by "
    "the first. Ollama needs them joined, by llama-gguf-split --merge."
)


def is_split(weights: Iterable[Weight]) -> bool:
    return sum(weight.output_bytes for weight in weights) > LARGEST_FILE


def split(stem: str, tensors: Sequence[Sequence[Weight]]) -> list[Shard]:
    """`tensors` has the weights of each tensor, which is never cut."""
    parts: list[list[str]] = []
    size = 0
    for weights in tensors:
        added = sum(weight.output_bytes for weight in weights)
        if not parts or size + added > LARGEST_PART:
            parts.append([])
            size = 0
        parts[-1] += (weight.key for weight in weights)
        size += added
    names = gguf_parts(f"{stem}-00001-of-{len(parts):05}.gguf")
    return [Shard(file=name, keys=tuple(keys)) for name, keys in zip(names, parts, strict=True)]


def metadata_of(file: str, whole: dict[str, Any], tensors: int) -> dict[str, Any]:
    """Only the first part has the model's metadata."""
    if len(names := gguf_parts(file)) == 1:
        return whole
    return (whole if file == names[0] else {}) | {
        "split.no": np.uint16(names.index(file)),
        "split.count": np.uint16(len(names)),
        "split.tensors.count": np.int32(tensors),
    }
