"""The values that bitsandbytes can store."""

from functools import cache

import torch
from torch import Tensor

from bitkiln.numerics import rounding
from bitkiln.numerics.bitsandbytes_import import bitsandbytes_functions
from bitkiln.numerics.grid import Grid, Rounded, Scales

NESTED_GROUP = 256


@cache
def code_book(kind: str) -> tuple[Tensor, tuple[int, ...]]:
    """The stored `quant_map`, and its indices from the lowest level to the highest."""
    book: Tensor = bitsandbytes_functions().get_4bit_type(kind, device="cpu")
    return book, tuple(book.argsort().tolist())


class FourBitGrid(Grid):
    def __init__(self, kind: str, group: int, nested: bool, weight: Tensor) -> None:
        book, self._order = code_book(kind)
        self.levels = tuple(book[index].item() for index in self._order)
        self.group = group
        self.dtype = weight.dtype
        self._kind = kind
        self._absmax = self.plain_scales(weight)
        # The offset stays stock's for any scales, so the quant state is stock's byte for byte.
        self._offset = self._absmax.mean() if nested else None

    def store(self, scales: Tensor) -> Scales:
        flat = scales.reshape(-1)
        if self._offset is None:
            return Scales(scales, {"absmax": flat})
        with torch.device(scales.device):
            codes, state = bitsandbytes_functions().quantize_blockwise(
                flat - self._offset, blocksize=NESTED_GROUP
            )
        outer = state.absmax.repeat_interleave(NESTED_GROUP)[: len(flat)]
        values = state.code[codes.int()] * outer + self._offset
        stored = {
            "absmax": codes,
            "nested_absmax": state.absmax,
            "nested_quant_map": state.code,
            "nested_offset": self._offset,
        }
        return Scales(values.view(scales.shape), stored)

    def nearest(self, weight: Tensor) -> Rounded:
        # Stock picks codes on the exact scales and rounds the scales afterwards.
        factors = 1 / self._absmax.view(-1).clamp(min=1e-38)
        codes = self.codes(weight.reshape(-1, self.group), factors)
        return Rounded(codes.view(weight.shape), self.store(self._absmax))


class Int8Grid(Grid):
    levels = tuple(float(level) for level in range(-128, 128))

    def __init__(self, weight: Tensor) -> None:
        self.group = weight.shape[1]
        self.dtype = weight.dtype

    def store(self, scales: Tensor) -> Scales:
        """Takes each row's largest magnitude, which is what the file holds."""
        return Scales(scales / 127, {"SCB": scales.view(-1)})

    def nearest(self, weight: Tensor) -> Rounded:
        largest = rounding.absmax(weight)
        if weight.dtype == torch.float32 and largest.min() > 1e-3 and largest.max() < 6e4:
            # Stock rounds through fp16. Following it, where that is safe, gives its very codes.
            weight = weight.half()
            largest = rounding.absmax(weight)
        factors = torch.where(largest > 1e-36, 127.0 / largest, 0)
        return Rounded(rounding.integer_codes(weight, factors, 8), self.store(largest[:, None]))
