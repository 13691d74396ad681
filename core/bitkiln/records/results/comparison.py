"""Several quants of one model, measured on the same inputs."""

from dataclasses import asdict, dataclass
from typing import Any

from bitkiln.records.results.accuracy import Accuracy
from bitkiln.records.results.quality import LayerError, Quality


@dataclass(frozen=True, kw_only=True)
class Compared:
    """A figure that the model's task does not have is None."""

    name: str
    format: str
    bits_per_weight: float | None
    weight_bytes: int
    kl: float | None
    kl_error: float | None
    kl_p99: float | None
    top1: float | None
    perplexity: float | None
    layers: tuple[LayerError, ...]
    notes: tuple[str, ...]
    quality: Quality | None = None
    """All of its figures."""
    accuracies: tuple[Accuracy, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Comparison:
    original: str
    original_perplexity: float | None
    original_weight_bytes: int
    text: str
    tokens: int
    results: tuple[Compared, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What one model replied to a prompt."""

    source: str
    text: str
