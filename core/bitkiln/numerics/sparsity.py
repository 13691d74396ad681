"""Whether weights are pruned, and to which n:m pattern."""

from dataclasses import dataclass, field

import torch

from bitkiln.records.results.inspection import Sparsity

_FEWEST_ZEROS = 0.1
_FEWEST_PRUNED = 0.1
_PATTERN_WIDTHS = (4, 8, 16)
# Short enough that its values share one scale in nearly every format.
_RUN = 32
_SAMPLED_RUNS = 1 << 14


@dataclass
class SparsityTally:
    """Takes a model's linear weights one by one, and keeps only counts."""

    weights: int = 0
    zeros: int = 0
    pruned: dict[str, int] = field(default_factory=dict)
    """Weights of pruned layers by their pattern, which is empty for none."""

    def merge(self, other: "SparsityTally") -> None:
        self.weights += other.weights
        self.zeros += other.zeros
        for found, count in other.pruned.items():
            self.pruned[found] = self.pruned.get(found, 0) + count

    def add_if_sparse(self, matrix: torch.Tensor) -> None:
        """Like `add`, but counts a matrix as unpruned if a sample of its rows is."""
        rows = matrix[:: max(len(matrix) // 8, 1)]
        if rows.count_nonzero() > (1 - _FEWEST_ZEROS / 2) * rows.numel():
            self.weights += matrix.numel()
        else:
            self.add(matrix)

    def add(self, matrix: torch.Tensor) -> bool:
        """Count a weight whose last dimension is its inputs, and say whether it is pruned."""
        zeros = matrix.numel() - int(torch.count_nonzero(matrix))
        self.weights += matrix.numel()
        self.zeros += zeros
        if not _FEWEST_ZEROS * matrix.numel() <= zeros < matrix.numel():
            return False
        found = pattern(matrix)
        if not found and zeros / matrix.numel() - _rounded_to_zero(matrix) < _FEWEST_ZEROS:
            return False
        self.merge(SparsityTally(pruned={found or "": matrix.numel()}))
        return True

    def result(self) -> Sparsity:
        zeros = self.zeros / max(self.weights, 1)
        share = sum(self.pruned.values()) / max(self.weights, 1)
        if share < _FEWEST_PRUNED:
            return Sparsity(zeros=zeros, pruned=False, pattern=None, summary=None)
        found = (next(iter(self.pruned)) or None) if len(self.pruned) == 1 else None
        shape = f"in a {found} pattern" if found else "in no single n:m pattern"
        extent = "" if share > 0.99 else f" The pruned layers hold {share:.0%} of those weights."
        summary = f"The model is pruned: {zeros:.1%} of its linear weights are zero, {shape}."
        return Sparsity(zeros=zeros, pruned=True, pattern=found, summary=summary + extent)

    def sentence(self) -> str | None:
        return self.result().summary


def pattern(matrix: torch.Tensor) -> str | None:
    """The sparsest `n:m` such that no run of m inputs has more than n weights."""
    kept, found = matrix != 0, []
    for width in _PATTERN_WIDTHS:
        if matrix.shape[-1] % width == 0:
            counts = kept.reshape(-1, width).sum(1, dtype=torch.uint8)
            most = int(counts.max())
            # If few runs reach the bound, it holds by chance.
            if 0 < most < width and 4 * int((counts == most).count_nonzero()) >= len(counts):
                found.append((most / width, width, most))
    return f"{min(found)[2]}:{min(found)[1]}" if found else None


def _rounded_to_zero(matrix: torch.Tensor) -> float:
    """A generous estimate of the share that a quantizer's grid alone would have made zero.

    Unpruned weights thin out smoothly from zero, so the shares on a run's first and second step
    tell the share on step zero. Pruning piles up far more there.
    """
    values = matrix.flatten()
    run = min(_RUN, len(values))
    runs = values[: len(values) // run * run].view(-1, run)
    sizes = runs[:: -(-len(runs) // _SAMPLED_RUNS)].float().abs()
    steps = sizes / sizes.masked_fill(sizes == 0, torch.inf).amin(1, keepdim=True)
    first = ((steps > 0) & (steps < 1.5)).float().mean().item() / 2
    second = ((steps >= 1.5) & (steps < 2.5)).float().mean().item() / 2
    return 1.5 * first * max(first / second, 1) if second else 1.0
