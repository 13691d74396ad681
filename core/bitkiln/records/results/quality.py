"""Measured closeness to the original."""

from dataclasses import dataclass

CLOSE_KL = 0.1
_FAR_KL = 0.5
_FAR_WEIGHT_ERROR = 0.25
_VERDICTS = (
    (0.02, "hard to tell from the original"),
    (CLOSE_KL, "close to the original"),
    (_FAR_KL, "noticeably different from the original"),
    (float("inf"), "far from the original"),
)


@dataclass(frozen=True)
class LayerError:
    name: str
    error: float
    """Relative L2: of the block's output when measured on text, of its weights otherwise."""


@dataclass(frozen=True)
class Quality:
    """`kind` is `text` or `weights`. A figure that was not measured is None."""

    kind: str
    layers: tuple[LayerError, ...]
    kl: float | None = None
    kl_error: float | None = None
    """The standard error of `kl`, from its spread between windows."""
    kl_p99: float | None = None
    top1: float | None = None
    perplexity: float | None = None
    original_perplexity: float | None = None
    tokens: int | None = None
    weight_error: float | None = None
    summary: str = ""
    notes: tuple[str, ...] = ()

    @property
    def far_off(self) -> bool:
        return (self.kl or 0) >= _FAR_KL or (self.weight_error or 0) >= _FAR_WEIGHT_ERROR

    def figures(self) -> list[tuple[str, str]]:
        """Labels and values, for a table."""
        if self.kind == "weights":
            return [("Relative weight error", f"{self.weight_error:.2%}")]
        spread = "" if self.kl_error is None else f" \u00b1 {self.kl_error:.2g}"
        return [
            ("Mean KL divergence, nats per token", f"{self.kl:.3g}{spread}"),
            ("99th-percentile KL", f"{self.kl_p99:.3g}"),
            ("Top-1 agreement", f"{self.top1:.1%}"),
            ("Perplexity, original", f"{self.original_perplexity:.4g}"),
            ("Perplexity, this model", f"{self.perplexity:.4g}"),
            ("Tokens measured", f"{self.tokens:,}"),
        ]


def text_summary(kl: float, top1: float) -> str:
    verdict = next(words for bound, words in _VERDICTS if kl < bound)
    return (
        f"This model is {verdict}: on the measuring text it picks the same next token "
        f"{top1:.0%} of the time."
    )


def weight_summary(error: float) -> str:
    return (
        f"The weights differ from the original's by {error:.1%}. This is weight error: "
        "the model's outputs were not measured."
    )
