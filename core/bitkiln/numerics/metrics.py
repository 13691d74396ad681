"""How far one model's outputs or weights are from another's."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

_ROWS = 64


@dataclass
class RelativeError:
    """Relative L2 error, summed over any number of tensors."""

    error: float = 0
    size: float = 0

    def add(self, found: Tensor, expected: Tensor) -> None:
        expected = expected.float()
        self.error += torch.dist(found.float(), expected).item() ** 2
        self.size += expected.norm().item() ** 2

    def add_tokens(self, found: Tensor, expected: Tensor) -> None:
        """Tokens are weighted equally, since a few have states large enough to hide the rest."""
        size = expected.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        self.add(found / size, expected / size)

    @property
    def value(self) -> float:
        return math.sqrt(self.error / self.size) if self.size else 0.0


@dataclass
class Divergence:
    """Next-token statistics, gathered window by window."""

    windows: list[Tensor] = field(default_factory=list)
    """KL(original || other) at each position."""
    agreed: int = 0
    losses: list[float] = field(default_factory=lambda: [0.0, 0.0])
    predicted: int = 0

    def add(
        self,
        original: Tensor,
        other: Tensor,
        tokens: Tensor | None = None,
        *,
        goes_on: bool = False,
    ) -> None:
        """Logits are [positions, vocabulary]; `tokens` are a text's, from the first position on.

        With `goes_on`, they are further positions of the last window.
        """
        divergences = [self.windows.pop()] if goes_on else []
        for start in range(0, len(original), _ROWS):
            p, q = (logits[start : start + _ROWS].log_softmax(-1) for logits in (original, other))
            # A token that both models rule out would give infinity minus infinity.
            divergences.append(torch.where(p > -math.inf, p.exp() * (p - q), 0).sum(-1).cpu())
            self.agreed += int((p.argmax(-1) == q.argmax(-1)).sum())
            if tokens is None:
                continue
            following = tokens[start + 1 : start + len(p) + 1, None]
            for side, scores in enumerate((p, q)):
                self.losses[side] -= scores.gather(1, following).sum().item()
            self.predicted += len(following)
        self.windows.append(torch.cat(divergences).clamp(min=0))

    @property
    def per_token(self) -> Tensor:
        return torch.cat(self.windows).double()

    @property
    def mean(self) -> float:
        return self.per_token.mean().item()

    @property
    def agreement(self) -> float:
        return self.agreed / len(self.per_token)

    @property
    def standard_error(self) -> float | None:
        """From the windows' means, since neighbouring tokens are not independent."""
        if len(self.windows) < 2:
            return None
        means = torch.stack([window.double().mean() for window in self.windows])
        return means.std().item() / math.sqrt(len(means))

    def perplexity(self, side: int) -> float:
        """Of the original (0) or the other model (1)."""
        return math.exp(min(self.losses[side] / self.predicted, 700))


def rank_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Spearman's, of each row. Equal scores share a rank."""
    ranks = [(side[:, :, None] - side[:, None]).sign().sum(-1).double() for side in (first, second)]
    same = (ranks[0] == ranks[1]).all(1)
    return torch.where(same, 1, torch.cosine_similarity(ranks[0], ranks[1]))


def neighbour_overlap(first: Tensor, second: Tensor, count: int) -> float:
    """The share of each vector's `count` nearest, by cosine, that are the same on both sides."""
    nearest = []
    for vectors in (first, second):
        unit = torch.nn.functional.normalize(vectors.double())
        nearest.append((unit @ unit.T).fill_diagonal_(-math.inf).topk(count).indices)
    return (nearest[0][:, :, None] == nearest[1][:, None]).any(-1).double().mean().item()
