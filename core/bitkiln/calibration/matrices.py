"""Rounding matrices for a calibration, with statistics where there are any."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from torch import Tensor

from bitkiln.formats.encoder import Encoder
from bitkiln.numerics.solver.problem import UnusableStatistics
from bitkiln.numerics.solver.scale_search import round_with_search
from bitkiln.numerics.solver.solve import solve
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.records.plan import Weight

# Of a head or an embedding, which may be far larger than any matrix of a block.
_WEIGHTS_AT_ONCE = 1 << 23


@dataclass
class Solved:
    rows: dict[str, list[Tensor]] = field(default_factory=dict)
    """Packed tensors by key, each in runs of rows."""
    starved_experts: int = 0
    fallback_layers: list[str] = field(default_factory=list)

    def add_rows(self, packed: dict[str, Tensor]) -> None:
        for key, tensor in packed.items():
            self.rows.setdefault(key, []).append(tensor)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {key: torch.cat(runs) if runs[1:] else runs[0] for key, runs in self.rows.items()}


def round_matrices(
    encoder: Encoder,
    weights: Sequence[Weight],
    matrices: Sequence[Tensor],
    statistics: Statistics | None,
    solved: Solved,
    gradients: Sequence[Tensor | None] = (),
) -> list[tuple[dict[str, Tensor], Tensor]]:
    """Each fp32 matrix packed, and its rounded values. They share an input.

    Without `statistics` they get a scale search alone. `solved` is told of layers that fall back.
    """
    orders = [encoder.column_order(weight) for weight in weights]
    if any(order is not None for order in orders) and len(weights) > 1:
        alone = zip_longest(weights, matrices, gradients)
        return [
            round_matrices(encoder, [w], [m], deepcopy(statistics), solved, [g])[0]
            for w, m, g in alone
        ]
    if (order := orders[0] if orders else None) is not None:
        matrices, statistics = [matrices[0][:, order]], statistics and _reordered(statistics, order)
    stored = [
        encoder.cast(w, matrix).contiguous() for w, matrix in zip(weights, matrices, strict=True)
    ]
    grids = [encoder.grid(weight, values) for weight, values in zip(weights, stored, strict=True)]
    if statistics is None or not weights:
        results = [
            round_with_search(m.contiguous(), g) for m, g in zip(matrices, grids, strict=True)
        ]
    else:
        try:
            results = solve(matrices, grids, statistics, gradients)
        except UnusableStatistics:
            known = set(solved.fallback_layers)
            solved.fallback_layers += [w.module for w in weights if w.module not in known]
            results = [grid.nearest(values) for grid, values in zip(grids, stored, strict=True)]
    back = slice(None) if order is None else order.argsort()
    dense = (grid.values(rounded)[:, back] for grid, rounded in zip(grids, results, strict=True))
    return [
        (encoder.pack(weight, rounded) | encoder.sample(weight, values), values)
        for weight, rounded, values in zip(weights, results, dense, strict=True)
    ]


def round_rows(
    encoder: Encoder, weight: Weight, statistics: Statistics | None, solved: Solved
) -> None:
    """Round a weight as the source has it, a run of rows at a time where its codec allows."""
    values = encoder.read_matrix(weight)
    step = _WEIGHTS_AT_ONCE // values.shape[1] if encoder.codec(weight).block else len(values)
    for rows in values.split(max(step, 1)):
        ((packed, _),) = round_matrices(
            encoder, [weight], [rows.float()], deepcopy(statistics), solved
        )
        solved.add_rows(packed)


def _reordered(statistics: Statistics, order: Tensor) -> Statistics:
    statistics.gram = statistics.hessian()[order[:, None], order]
    if statistics.cross is not None:
        statistics.cross = statistics.cross[order[:, None], order]
    if statistics.output_cross is not None:
        statistics.output_cross = statistics.output_cross[:, order]
    return statistics
