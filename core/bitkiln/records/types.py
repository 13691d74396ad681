"""The quant types on offer, in the words that help a person choose."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantType:
    name: str
    format: str
    audience: str
    loads_in: str
    calibrates: bool = False
    aliases: tuple[str, ...] = ()
    """Other names that a user may give for it."""
    group_sizes: tuple[int, ...] = ()
    """The values that `--group-size` may take."""
    needs_importance: bool = False
    """Whether rounding to nearest is refused, as by `llama-quantize` without a matrix."""
    pipeline_tag: str = ""
    """For the card, where an output serves only this task whatever its source did."""
    splits_experts: bool = False
    """Whether its files hold each expert's matrices apart, however the source holds them."""
    mixes: bool = False
    """Whether it takes a size, within which each tensor gets its own type."""


BITSANDBYTES = "bitsandbytes"
COMPRESSED = "compressed-tensors"
FP8 = "fp8"
GGUF = "gguf"
MLX = "mlx"
DENSE = "dense"

TYPES: dict[str, QuantType] = {}
"""Filled by `formats.registry`. The first is the default."""


def unaliased(name: str) -> str:
    return next((kind.name for kind in TYPES.values() if name in kind.aliases), name)
