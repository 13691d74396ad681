"""Rounding matrices for a calibration, with statistics where there are any."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from bitkiln.formats.encoder import Encoder
from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.numerics.solver.problem import UnusableStatistics
from bitkiln.numerics.solver.scale_search import round_with_search
from bitkiln.numerics.solver.solve import Layer, solve, solve_batch
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.records.plan import Weight

# A head or an embedding may be far larger than a block's matrices, so it is rounded in pieces.
WEIGHTS_AT_ONCE = 1 << 23


Packed = tuple[dict[str, Tensor], Tensor]
"""A matrix as its codec's tensors, and its rounded values."""


class Matrices(NamedTuple):
    """Weights that share an input."""

    weights: Sequence[Weight]
    values: Sequence[Tensor]
    statistics: Statistics | None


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
) -> list[Packed]:
    """Round fp32 matrices that share an input.

    Without `statistics` they get only a scale search. `solved` records layers that fall back.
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
    stored, grids = _grids(encoder, weights, matrices)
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
    return _packed(encoder, weights, grids, results, order)


def round_batch(encoder: Encoder, layers: Sequence[Matrices], solved: Solved) -> list[list[Packed]]:
    """`round_matrices` for several layers of one shape, as one batch where possible."""
    seen = {
        number: Layer(matrices, _grids(encoder, weights, matrices)[1], deepcopy(statistics))
        for number, (weights, matrices, statistics) in enumerate(layers)
        if layers[1:]
        and statistics
        and [w.codec for w in weights] == [w.codec for w in layers[0].weights]
        and weights
        and all(encoder.column_order(weight) is None for weight in weights)
    }
    results: dict[int, list[Rounded]] = {}
    # If the batch fails, solving one by one finds the layer at fault.
    with suppress(UnusableStatistics):
        results = dict(zip(seen, solve_batch(list(seen.values())) if seen else (), strict=True))
    return [
        _packed(encoder, layer.weights, seen[number].grids, results[number], None)
        if number in results
        else round_matrices(encoder, *layer, solved)
        for number, layer in enumerate(layers)
    ]


def _grids(
    encoder: Encoder, weights: Sequence[Weight], matrices: Sequence[Tensor]
) -> tuple[list[Tensor], list[Grid]]:
    stored = [encoder.cast(w, m).contiguous() for w, m in zip(weights, matrices, strict=True)]
    return stored, list(map(encoder.grid, weights, stored))


def _packed(
    encoder: Encoder,
    weights: Sequence[Weight],
    grids: Sequence[Grid],
    results: Sequence[Rounded],
    order: Tensor | None,
) -> list[Packed]:
    back = slice(None) if order is None else order.argsort()
    dense = (grid.values(rounded)[:, back] for grid, rounded in zip(grids, results, strict=True))
    return [
        (encoder.pack(weight, rounded) | encoder.sample(weight, values), values)
        for weight, rounded, values in zip(weights, results, dense, strict=True)
    ]


def round_rows(
    encoder: Encoder, weight: Weight, statistics: Statistics | None, solved: Solved
) -> None:
    """Round a weight read from the source, some rows at a time if its codec allows."""
    values = encoder.read_matrix(weight)
    step = WEIGHTS_AT_ONCE // values.shape[1] if encoder.codec(weight).block else len(values)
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
