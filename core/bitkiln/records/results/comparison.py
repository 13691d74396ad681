"""Several quants of one model, measured on the same text."""

from dataclasses import asdict, dataclass
from typing import Any

from bitkiln.records.results.quality import LayerError


@dataclass(frozen=True)
class Compared:
    name: str
    format: str
    bits_per_weight: float | None
    weight_bytes: int
    kl: float
    kl_error: float | None
    kl_p99: float
    top1: float
    perplexity: float
    layers: tuple[LayerError, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    original: str
    original_perplexity: float
    original_weight_bytes: int
    text: str
    tokens: int
    results: tuple[Compared, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Answer:
    """What one model replied to a prompt."""

    source: str
    text: str
