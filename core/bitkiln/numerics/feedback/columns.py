"""Rounding a panel one column at a time, under fixed scales."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from bitkiln.numerics import gpu, rounding
from bitkiln.numerics.feedback.panel import Panel
from bitkiln.numerics.jit import in_slices, kernel, wide_vectors
from bitkiln.numerics.levels import nearest, table_of
from bitkiln.numerics.matmul import add_product

_COLUMNS_ON_CPU = 64
_TILE = 256


def round_columns(levels: tuple[float, ...], panel: Panel) -> None:
    aims, residuals, coupling = panel.aims, panel.residuals, panel.coupling
    scales = panel.scales.values[panel.groups]
    inverses = panel.scales.inverses[panel.groups].mul_(panel.live)
    if panel.scales.offsets is not None:
        aims -= (offsets := panel.scales.offsets[panel.groups])
        residuals -= offsets
    size, round_run = _COLUMNS_ON_CPU, _on_cpu if rounding.fused(aims) else _in_torch
    if gpu.takes(aims):
        size, round_run = gpu.PANEL, gpu.round_in_turn
    for start in range(0, aims.shape[1], size):
        run = slice(start, start + size)
        add_product(aims[:, run], coupling[:, run, :start], residuals[:, :start])
        parts = (part[:, run] for part in (aims, scales, inverses, residuals, panel.codes))
        round_run(levels, coupling[:, run, run], *parts)


def _in_torch(levels: tuple[float, ...], coupling: Tensor, *parts: Tensor) -> None:
    aims, scales, inverses, residuals, codes = parts
    table = aims.new_tensor(levels)
    for row in range(aims.shape[1]):
        aim = aims[:, row] + (coupling[:, row, None, :row] @ residuals[:, :row])[:, 0]
        codes[:, row] = picked = rounding.nearest_codes(aim * inverses[:, row], levels)
        residuals[:, row] -= table[picked] * scales[:, row]


def _on_cpu(levels: tuple[float, ...], coupling: Tensor, *parts: Tensor) -> None:
    def run(arrays: Sequence[Any], outputs: slice) -> None:
        _kernel(outputs.start, min(outputs.stop, parts[0].shape[2]), table_of(levels), arrays)

    for layer in zip(coupling.contiguous(), *parts, strict=True):
        in_slices(parts[0].shape[2], 4 * _TILE, partial(run, tuple(t.numpy() for t in layer)))


@kernel
def _kernel(first: int, last: int, table: Any, arrays: Any) -> None:
    """For the outputs from `first` to `last`, a tile at a time."""
    wide_vectors()
    coupling, aims, scales, inverses, residuals, codes = arrays
    for start in range(first, last, _TILE):
        stop = min(start + _TILE, last)
        for row in range(len(aims)):
            aim = aims[row, start:stop]
            for earlier in range(row):
                share, error = coupling[row, earlier], residuals[earlier, start:stop]
                for i in range(len(aim)):
                    aim[i] += share * error[i]
            scale, inverse = scales[row, start:stop], inverses[row, start:stop]
            residual, code = residuals[row, start:stop], codes[row, start:stop]
            for i in range(len(aim)):
                level, number = nearest(aim[i] * inverse[i], table)
                residual[i] -= level * scale[i]
                code[i] = np.uint8(np.int32(number))
