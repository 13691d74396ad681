"""Measured closeness to the original."""

from bisect import bisect_right
from dataclasses import dataclass

from bitkiln.records.tasks import MASKED_WORDS, TASKS

CLOSE_KL = 0.1
ORIGINAL = "the original"
QUANTIZED_SOURCE = "the quantized source"
_FAR_WEIGHT_ERROR = 0.25
VERDICTS = ("hard to tell from", "close to", "noticeably different from", "far from")
# By what a task gives: the name of its loss, and where each verdict but the last ends.
_LOSSES = {
    "tokens": ("KL divergence (nats per token)", (0.02, CLOSE_KL, 0.5)),
    "vectors": ("1 - cosine", (0.003, 0.02, 0.1)),
    "scores": ("1 - rank correlation", (0.01, 0.05, 0.25)),
    "labels": ("KL divergence (nats)", (0.002, 0.03, 0.2)),
    "transcripts": ("KL divergence (nats per token)", (0.02, CLOSE_KL, 0.5)),
}
_WORD_ERRORS = (0.02, 0.08, 0.3)
# Where all vectors lie close together, as e5's do, a high cosine hides a changed ranking.
_NEIGHBOURS_LOST = (0.04, 0.15, 0.4)


@dataclass(frozen=True)
class LayerError:
    name: str
    error: float
    """Relative L2: of the block's output when the model was run, of its weights otherwise."""


@dataclass(frozen=True, kw_only=True)
class Quality:
    """`kind` is `weights` or a task, such as `text`. A figure that was not measured is None."""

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
    windows: int | None = None
    weight_error: float | None = None
    summary: str = ""
    notes: tuple[str, ...] = ()
    cosine: float | None = None
    """The mean cosine between the original's vector and this model's."""
    worst_cosine: float | None = None
    neighbour_overlap: float | None = None
    """The share of each input's `neighbours` nearest ones that stay among them."""
    neighbours: int | None = None
    rank_correlation: float | None = None
    """Spearman's, over a query's candidates. `top1` is then how often the best stays the best."""
    word_error: float | None = None
    """The word error rate against the original's transcript."""
    picture_kl: float | None = None
    """KL over an answer about a picture. `kl` then covers text alone."""
    picture_top1: float | None = None
    prediction_error: float | None = None
    """Relative L2 of a pipeline's predictions over a few denoising steps."""
    by_subject: dict[str, float] | None = None
    """Mean KL on each kind of the default text. In chat, only the assistant's turns count."""
    by_position: tuple[tuple[int, float], ...] | None = None
    """In long windows: where each run of positions ends, and its mean KL."""
    inputs: str = ""
    """What was measured on, besides windows of text."""
    credit: str = ""
    baseline: str = ORIGINAL
    """The model that every figure compares with: the original, or a quantized source."""

    @property
    def ran(self) -> bool:
        """Whether the figures are of outputs, and not of weights."""
        return self.kind in TASKS

    @property
    def loss(self) -> tuple[str, float]:
        """The name and the value of the main figure. Zero is the baseline."""
        if not self.ran:
            return "Relative weight error", self.weight_error or 0
        likeness = self.rank_correlation if self.cosine is None else self.cosine
        value = self.kl or 0 if likeness is None else max(1 - likeness, 0)
        return _LOSSES[TASKS[self.kind].gives][0], value

    @property
    def grade(self) -> int:
        """From 0, hard to tell from the baseline, to 3, far from it. The worst figure decides."""
        if not self.ran:
            return 3 * (self.loss[1] >= _FAR_WEIGHT_ERROR)
        task = TASKS[self.kind]
        # A mask has a whole vocabulary to choose from, as a next token does.
        bounds = _LOSSES["tokens" if task is MASKED_WORDS else task.gives][1]
        kept = 1 if self.neighbour_overlap is None else self.neighbour_overlap
        return max(
            bisect_right(bounds, max(self.loss[1], self.picture_kl or 0)),
            bisect_right(_WORD_ERRORS, self.word_error or 0),
            bisect_right(_NEIGHBOURS_LOST, 1 - kept),
        )

    @property
    def close(self) -> bool:
        return self.grade <= 1

    @property
    def far_off(self) -> bool:
        return self.grade == len(VERDICTS) - 1

    def figures(self) -> list[tuple[str, str]]:
        """Labels and values, for a table."""
        return [(label, value) for label, _, value in self._rows()]

    def columns(self) -> dict[str, str]:
        """The main figures by short names, for a table of several models."""
        return {short: value for _, short, value in self._rows() if short}

    def _rows(self) -> list[tuple[str, str, str]]:
        gives = TASKS[self.kind].gives if self.ran else ""
        spread = "" if self.kl_error is None else f" \u00b1 {self.kl_error:.2g}"
        unit = "nats" if gives == "labels" else "nats per token"
        top = "Best candidate stays the best" if gives == "scores" else "Top-1 agreement"
        nearest = f"Overlap of the {self.neighbours} nearest neighbours"
        rows = [
            ("Relative error of the prediction", "Prediction", self.prediction_error, "{:.2%}"),
            ("Relative weight error", "Weight error", self.weight_error, "{:.2%}"),
            (f"Mean cosine to {self.baseline}'s vector", "Cosine", self.cosine, "{:.5f}"),
            ("Worst cosine", "Worst", self.worst_cosine, "{:.5f}"),
            (nearest, "Neighbours", self.neighbour_overlap, "{:.1%}"),
            ("Rank correlation (Spearman)", "Rank correlation", self.rank_correlation, "{:.4f}"),
            (f"Mean KL divergence, {unit}", "KL", self.kl, "{:.3g}" + spread),
            *((f"KL on {name}", "", kl, "{:.3g}") for name, kl in (self.by_subject or {}).items()),
            ("99th-percentile KL", "", self.kl_p99, "{:.3g}"),
            (top, "Top-1", self.top1, "{:.1%}"),
            (f"Word error against {self.baseline}", "Word error", self.word_error, "{:.1%}"),
            (
                f"Perplexity, {self.baseline.removeprefix('the ')}",
                "",
                self.original_perplexity,
                "{:.4g}",
            ),
            ("Perplexity, this model", "Perplexity", self.perplexity, "{:.4g}"),
            ("Tokens measured", "", self.tokens, "{:,}"),
            ("Mean KL with a picture", "KL with a picture", self.picture_kl, "{:.3g}"),
            ("Top-1 agreement with a picture", "", self.picture_top1, "{:.1%}"),
        ]
        return [(name, short, form.format(v)) for name, short, v, form in rows if v is not None]
