"""What a checkpoint's headers and config say about it."""

from dataclasses import dataclass

GPU_SIZES_GB = (8, 12, 16, 24, 32, 48, 80, 96, 141)


@dataclass(frozen=True, kw_only=True)
class LayerRow:
    """The tensors of one layer type that are stored in one way."""

    name: str
    """Such as `q_proj`."""
    role: str
    """`linear`, `head`, `embedding` or `other`; `unknown` for the tensors of an unknown format."""
    scheme: str
    count: int
    parameters: int | None
    bytes: int
    bits_per_weight: float | None


@dataclass(frozen=True, kw_only=True)
class Sparsity:
    zeros: float
    """The share of the linear layers' weights that are zero, for whatever reason."""
    pruned: bool
    """False where rounding alone explains the zeros."""
    pattern: str | None
    """Such as `2:4`, where every pruned layer follows it."""
    summary: str | None
    """The same as a sentence; None for a model that is not pruned."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """A figure is None where it cannot be known, as in an unknown format, or does not apply."""

    source: str
    format: str
    architecture: str | None
    parameters: int | None
    weight_bytes: int
    """The bytes of all tensors."""
    bits_per_weight: float | None
    """Of linear layers without the head and embeddings, with all scales and code books."""
    head_bits_per_weight: float | None
    """For a tied head, the embedding's bits per weight."""
    layers: tuple[LayerRow, ...]
    context: int
    kv_cache_bytes: int | None
    """For one sequence of `context` tokens, at 16 bits."""
    memory_bytes: int
    """Weights, cache and room to run."""
    fits_gpus_gb: tuple[int, ...]
    """Those of `GPU_SIZES_GB` that hold `memory_bytes`."""
    sparsity: Sparsity | None
    """Only when the weights were read."""
    notes: tuple[str, ...]
