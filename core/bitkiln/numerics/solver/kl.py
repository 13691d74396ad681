"""What rounding a weight would add to the model's KL, from gradients of sampled labels.

With such gradients G, an error E adds about half the mean of <G, E>². Errors of different weights
are unrelated, so that is a sum over rows and columns, each with its own importance.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bitkiln.numerics.grid import Grid
from bitkiln.numerics.solver.problem import feedback_importance
from bitkiln.numerics.solver.scale_search import search_scales
from bitkiln.numerics.solver.statistics import Statistics

GridFor = Callable[[Tensor, Callable[[], float]], Grid]
"""A codec's `grid`."""

_SAMPLED_WEIGHTS = 1 << 17
_FEWEST_ROWS = 32


class KlEstimator:
    """For one matrix [outputs, inputs]. With `feedback`, columns make up for each other's error."""

    def __init__(self, weight: Tensor, feedback: bool) -> None:
        self._weight, (rows, columns) = weight, weight.shape
        self._rows, self._columns = weight.new_zeros(rows), weight.new_zeros(columns)
        self._statistics = Statistics.empty(weight, columns) if feedback else None

    def add(self, gradient: Tensor) -> None:
        self._rows += torch.linalg.vector_norm(gradient, dim=1).square()
        self._columns += torch.linalg.vector_norm(gradient, dim=0).square()
        if self._statistics:
            self._statistics.add_gram(gradient)

    def finish(self, tokens: int, searched: bool) -> Callable[[GridFor], float]:
        """A function that gives the KL which a codec adds. The gradients cover `tokens` tokens.

        It rounds a sample of the rows, drawn in proportion to their expected loss.
        """
        sizes = torch.linalg.vector_norm(self._weight, dim=1).square()
        shares, total = (self._rows * sizes).double().cumsum(0), self._columns.sum().item()
        if not shares[-1]:
            return lambda grid_for: 0.0
        importance = self._columns / total
        if self._statistics:
            self._statistics.tokens = tokens
            importance = feedback_importance(self._statistics).minimum(self._columns) / total
        count = max(_SAMPLED_WEIGHTS // len(importance), _FEWEST_ROWS)
        places = (torch.arange(count, device=sizes.device) + 0.5) / count * shares[-1]
        picked, times = torch.searchsorted(shares, places).unique(return_counts=True)
        rows, factors = self._weight[picked], times / sizes[picked] * (shares[-1].item() / count)

        def estimate(grid_for: GridFor) -> float:
            grid = grid_for(rows, lambda: rows.abs().max().item())
            if searched:
                weighing = importance / importance.mean()
                scales = search_scales(rows, weighing, grid, quick=True)
                rounded = grid.round_on(rows, scales, weighing)
            else:
                rounded = grid.nearest(rows)
            errors = (grid.values(rounded) - rows).square() @ importance
            return float(errors @ factors) / (2 * tokens)

        return estimate
