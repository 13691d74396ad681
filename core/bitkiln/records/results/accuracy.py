"""A quant's accuracy on one of lm-eval's tasks, beside its original's."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    task: str
    questions: int
    original: float
    accuracy: float
    margin: float
    """Half the 95% interval of the difference, paired by question."""
    flipped: int
    """The questions that the two models answer differently."""

    @property
    def difference(self) -> float:
        return self.accuracy - self.original
