"""The quant types on offer, in the words that help a person choose."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantType:
    name: str
    family: str
    audience: str
    loads_in: str
    calibrates: bool = False


BITSANDBYTES = "bitsandbytes"
COMPRESSED = "compressed-tensors"
GGUF = "gguf"
DENSE = "dense"

TYPES: dict[str, QuantType] = {}
"""Filled by `formats.registry`. The first is the default."""
