"""The nearest entry of a codebook, under several scales at once.

For values x, column weights w and an entry g, the error at scale s is s² Σ w g² - 2 s Σ w g x, plus
a constant. Neither sum depends on s, and the first is the same in every row.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitkiln.numerics import rounding
from bitkiln.numerics.jit import in_slices, summing_kernel, wide_vectors

_TILE = 128
_VALUES_IN_TORCH = 1 << 26


def nearest_entries(x: Tensor, w: Tensor, scales: Tensor, book: Tensor) -> tuple[Tensor, Tensor]:
    """The errors, less their constant, and the entries' numbers. Both are shaped like `scales`.

    `x` is [runs, size, rows] and `w` [runs, size]. `scales` are [runs, tries, rows], and `book` is
    [entries, size].
    """
    errors = torch.empty_like(scales, memory_format=torch.contiguous_format)
    picks = torch.empty_like(errors, dtype=torch.int32)
    if not rounding.fused(x):
        _in_torch(x, w, scales, book, errors, picks)
        return errors, picks
    arrays = tuple(t.contiguous().numpy() for t in (x, w, scales, book, errors, picks))
    in_slices(x.shape[2], 4 * _TILE, partial(_on_cpu, arrays))
    return errors, picks


def _in_torch(x: Tensor, w: Tensor, scales: Tensor, book: Tensor, *out: Tensor) -> None:
    step = max(_VALUES_IN_TORCH // (len(book) * scales[0].numel()), 1)
    for start in range(0, len(x), step):
        runs = slice(start, start + step)
        weighted = book * w[runs, None]
        norms, products = (weighted * book).sum(2)[:, None, :, None], (weighted @ x[runs])[:, None]
        tried = scales[runs, :, None]
        out[0][runs], out[1][runs] = (tried * (tried * norms - 2 * products)).min(2)


def _on_cpu(arrays: tuple[Any, ...], rows: slice) -> None:
    _kernel(rows.start, min(rows.stop, arrays[0].shape[2]), *arrays)


@summing_kernel
def _kernel(
    first: int, last: int, x: Any, w: Any, scales: Any, book: Any, errors: Any, picks: Any
) -> None:
    wide_vectors()
    size, tries = x.shape[1], scales.shape[1]
    # Tiles of a fixed shape, which overlap nothing, let the loops over rows run as plain vectors.
    own, tried = np.zeros((8, _TILE), np.float32), np.zeros((tries, _TILE), np.float32)
    best, found = np.empty((tries, _TILE), np.float32), np.zeros((tries, _TILE), np.int32)
    products, norms = np.empty(_TILE, np.float32), np.empty(len(book), np.float32)
    twice = np.zeros((len(book), 8), np.float32)
    for run in range(len(x)):
        for entry in range(len(book)):
            norms[entry] = 0
            for j in range(size):
                twice[entry, j] = 2 * w[run, j] * book[entry, j]
                norms[entry] += w[run, j] * book[entry, j] * book[entry, j]
        for start in range(first, last, _TILE):
            count = min(_TILE, last - start)
            own[:size, :count] = x[run, :, start : start + count]
            tried[:, :count] = scales[run, :, start : start + count]
            best[:] = np.inf
            for entry in range(len(book)):
                a, b, c, d, e, f, g, h = twice[entry]
                norm, number = norms[entry], np.int32(entry)
                for i in range(_TILE):
                    low = a * own[0, i] + b * own[1, i] + c * own[2, i] + d * own[3, i]
                    products[i] = (
                        low + e * own[4, i] + f * own[5, i] + g * own[6, i] + h * own[7, i]
                    )
                for k in range(tries):
                    for i in range(_TILE):
                        error = tried[k, i] * (tried[k, i] * norm - products[i])
                        found[k, i] = number if error < best[k, i] else found[k, i]
                        best[k, i] = min(error, best[k, i])
            errors[run, :, start : start + count] = best[:, :count]
            picks[run, :, start : start + count] = found[:, :count]
