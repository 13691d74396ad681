"""bitsandbytes' tensor types."""

import json
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.base import ChunkedCodec, Codec
from bitkiln.numerics import rounding
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.numerics.grid import Grid, Rounded, Scales
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import CONFIG_NAMES, FROM_RECIPE, ITEM_BYTES, TensorInfo
from bitkiln.storage.tensors.source import Chunked

NESTED_GROUP = 256
STATE = "weight.quant_state.bitsandbytes__"
_TYPICAL_STATE_BYTES = {False: 80, True: 170}


@cache
def code_book(kind: str) -> tuple[Tensor, tuple[int, ...]]:
    """The stored `quant_map`, and its indices from the lowest level to the highest."""
    from bitsandbytes import functional

    book: Tensor = functional.get_4bit_type(kind, device="cpu")
    return book, tuple(book.argsort().tolist())


class FourBitGrid(Grid):
    def __init__(self, kind: str, group: int, nested: bool, weight: Tensor) -> None:
        super().__init__(sorted(code_book(kind)[0].tolist()), group, weight.dtype)
        self._absmax = self.plain_scales(weight).values
        # The offset is bitsandbytes' own whatever the scales, so the quant state has its bytes.
        self._offset = self._absmax.mean() if nested else None

    def store(self, scales: Tensor, offsets: Tensor | None = None) -> Scales:
        if self._offset is None:
            return Scales(scales, {"absmax": scales.reshape(-1)})
        stored = _nested(scales.reshape(-1), self._offset)
        outer = stored["nested_absmax"].repeat_interleave(NESTED_GROUP)[: scales.numel()]
        values = stored["nested_quant_map"][stored["absmax"].int()] * outer + self._offset
        return Scales(values.view(scales.shape), stored)

    def nearest(self, weight: Tensor) -> Rounded:
        # bitsandbytes picks codes on the exact scales, and rounds the scales afterwards.
        factors = 1 / self._absmax.view(-1).clamp(min=1e-38)
        codes = rounding.codes(weight.reshape(-1, self.group), factors, self.levels)
        return Rounded(codes.view(weight.shape), self.store(self._absmax))


def _nested(scales: Tensor, offset: Tensor) -> dict[str, Tensor]:
    with torch.device(scales.device):
        from bitsandbytes import functional

        codes, state = functional.quantize_blockwise(scales - offset, blocksize=NESTED_GROUP)
    return {
        "absmax": codes,
        "nested_absmax": state.absmax,
        "nested_quant_map": state.code,
        "nested_offset": offset,
    }


class Int8Grid(Grid):
    def store(self, scales: Tensor, offsets: Tensor | None = None) -> Scales:
        """Takes each row's largest magnitude, which is what the file holds."""
        return Scales(scales / 127, {"SCB": scales.view(-1)})

    def nearest(self, weight: Tensor) -> Rounded:
        largest = rounding.absmax(weight)
        if weight.dtype == torch.float32 and largest.min() > 1e-3 and largest.max() < 6e4:
            # bitsandbytes rounds through fp16. Doing so too, where it is safe, gives its codes.
            weight = weight.half()
            largest = rounding.absmax(weight)
        factors = torch.where(largest > 1e-36, 127.0 / largest, 0)
        return Rounded(rounding.codes(weight, factors, self.levels), self.store(largest[:, None]))


class FourBit(ChunkedCodec):
    def __init__(self, recipe: Recipe, group: int, dtype: str) -> None:
        self.name, self.group, self._dtype = recipe.type, group, dtype
        self._storage, self._nested = FROM_RECIPE[recipe.quant_storage], recipe.double_quant

    def misfit(self, rows: int, columns: int) -> str | None:
        # On AVX-512 processors bitsandbytes fails on other shapes, or reads the wrong scales.
        if rows % 32 or columns % self.group:
            return "a side is not a multiple of 32, which bitsandbytes needs on CPUs"
        return None

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        storage, blocks = self._storage, rows * columns // self.group
        layout = {
            "weight": TensorInfo((rows * columns // 2 // ITEM_BYTES[storage], 1), storage),
            "weight.absmax": TensorInfo((blocks,), "U8" if self._nested else "F32"),
            "weight.quant_map": TensorInfo((16,), "F32"),
            STATE + self.name: TensorInfo((_TYPICAL_STATE_BYTES[self._nested],), "U8"),
        }
        if self._nested:
            layout["weight.nested_absmax"] = TensorInfo((math.ceil(blocks / NESTED_GROUP),), "F32")
            layout["weight.nested_quant_map"] = TensorInfo((256,), "F32")
        return layout

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return FourBitGrid(self.name, self.group, self._nested, values)

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        rest = self._quant_state(dict(rounded.scales.stored), tuple(rounded.codes.shape))
        return {"weight": self._nibbles(rounded).view(TORCH_DTYPES[self._storage])[:, None], **rest}

    def round_chunk(self, groups: Tensor) -> tuple[Tensor, ...]:
        rounded = FourBitGrid(self.name, self.group, False, groups).nearest(groups)
        packed = self._nibbles(rounded).cpu().view(TORCH_DTYPES[self._storage])
        return packed, rounded.scales.stored["absmax"]

    def join(
        self, chunks: Sequence[tuple[Tensor, ...]], rows: int, columns: int
    ) -> dict[str, Chunked]:
        packed, peaks = zip(*chunks, strict=True)
        absmax = torch.cat(peaks)
        scales = _nested(absmax, absmax.mean()) if self._nested else {"absmax": absmax}
        rest = self._quant_state(scales, (rows, columns))
        return {
            "weight": Chunked(self.shapes(rows, columns)["weight"], packed),
            **{name: Chunked.of(tensor.cpu()) for name, tensor in rest.items()},
        }

    def _nibbles(self, rounded: Rounded) -> Tensor:
        return rounding.pack_nibbles(rounded.codes, code_book(self.name)[1], first_high=True)

    def _quant_state(self, scales: dict[str, Tensor], shape: tuple[int, ...]) -> dict[str, Tensor]:
        state: dict[str, Any] = {
            "quant_type": self.name,
            "blocksize": self.group,
            "dtype": CONFIG_NAMES[self._dtype],
            "shape": shape,
        }
        if self._nested:
            state["nested_blocksize"] = NESTED_GROUP
            state["nested_dtype"] = "float32"
            state["nested_offset"] = scales.pop("nested_offset").item()
        return {
            "weight.quant_map": code_book(self.name)[0].clone(),
            STATE + self.name: torch.tensor(
                list(json.dumps(state).encode()), dtype=torch.uint8, device="cpu"
            ),
            **{f"weight.{name}": tensor for name, tensor in scales.items()},
        }


class Int8(Codec):
    name = "int8"

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        return {
            "weight": TensorInfo((rows, columns), "I8"),
            "SCB": TensorInfo((rows,), "F32"),
            "weight_format": TensorInfo((), "U8"),
        }

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return Int8Grid(range(-128, 128), values.shape[1], values.dtype)

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        codes, scales = rounded.codes, rounded.scales.stored
        return {
            "weight": (codes ^ 128).view(torch.int8),
            "weight_format": codes.new_zeros(()),
            **scales,
        }
