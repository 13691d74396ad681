"""Quantized checkpoints seen as dense ones: what every format's reader provides."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import Span, TensorInfo
from bitkiln.storage.tensors.source import TensorSource


@dataclass(frozen=True)
class Packed:
    """One weight that is stored as several tensors, or as one that is not its plain values."""

    key: str
    """Its key in a dense checkpoint."""
    shape: tuple[int, ...]
    """[outputs, inputs] for a linear layer, or [count] where the headers give no more."""
    parts: tuple[str, ...]
    """Every stored key that belongs to it: codes, scales, code books and so on."""
    scheme: str
    """Such as `nf4` or `int4, groups of 128`; empty where the values are stored plainly."""
    decode: Callable[[], torch.Tensor]
    """Reads the parts and gives the values as the format's own loader would."""
    padding: int = 0
    """By how much `shape` may overstate its last dimension, where rows are padded to words."""
    decode_chunks: Callable[[], Iterator[torch.Tensor]] | None = None
    """Decodes the values flat and in chunks, if the format allows that."""
    decode_slice: Callable[[int], torch.Tensor] | None = None
    """Decodes one expert of a stack."""

    @classmethod
    def stack(
        cls,
        key: str,
        shape: tuple[int, ...],
        parts: tuple[str, ...],
        scheme: str,
        decode_slice: Callable[[int], torch.Tensor],
    ) -> "Packed":
        def decode() -> torch.Tensor:
            whole = torch.empty(shape, dtype=torch.float32, device="cpu")
            for index in range(len(whole)):
                whole[index] = decode_slice(index)
            return whole

        return cls(key, shape, parts, scheme, decode, decode_slice=decode_slice)


class Unreadable(BitkilnError):
    """A variant or a damaged layout that a reader cannot decode rightly."""

    def __init__(self, fact: str) -> None:
        super().__init__(f"{fact}, so bitkiln cannot decode it. Use the model's dense original.")
        self.fact = fact


@dataclass(frozen=True)
class View:
    """A checkpoint of another library, under transformers' names."""

    config: dict[str, Any]
    stored: TensorSource
    packed: list[Packed]
    problem: str = ""
    """Why its names could not be mapped. It can then be inspected, but not run."""


@dataclass(frozen=True)
class Reader:
    """A quantized format that is stored in safetensors. Its functions take its config."""

    name: str
    find: Callable[[Mapping[str, Any], TensorSource], list[Packed]]
    """Finds the format's weights from the headers, or raises `Unreadable`."""
    aliases: tuple[str, ...] = ()
    """Values of `quant_method` that mean it, besides its name."""
    rounds_activations: Callable[[Mapping[str, Any]], bool] = lambda config: False
    packs_weights: Callable[[Mapping[str, Any]], bool] = lambda config: True
    wide: bool = False
    """Whether its runtime computes with the decoded values unrounded."""
    view: Callable[[Mapping[str, Any], Mapping[str, Any], TensorSource], View] | None = None
    """In place of `find`, where names differ from transformers'. Takes the model's config first."""


class Unpacked(TensorSource):
    """`stored` with each packed weight in place of its parts.

    Values are rounded to `dtype`, or with `wide` left in float32 as their format's loader has them.
    """

    def __init__(
        self, stored: TensorSource, packed: Sequence[Packed], dtype: str, wide: bool = False
    ) -> None:
        self._read_as = torch.float32 if wide else TORCH_DTYPES[dtype]
        self._stored = stored
        self._dtype = dtype
        self._transposed: set[str] = set()
        self.packed = {weight.key: weight for weight in packed}
        owners = {part: weight for weight in packed for part in weight.parts}
        self._infos: dict[str, TensorInfo] = {}
        for key, info in stored.infos.items():
            if weight := owners.get(key):
                self._infos[weight.key] = TensorInfo(weight.shape, dtype)
            else:
                self._infos[key] = info
        self.infos = self._infos

    def reshape(self, key: str, shape: tuple[int, ...], transposed: bool) -> None:
        """Give a packed weight the model's shape. Formats store a Conv1D as a linear layer."""
        weight = self.packed[key]
        wanted = shape[::-1] if transposed else shape
        if len(weight.shape) == 1:
            wanted = (math.prod(shape),)
        if (
            weight.shape[:-1] == wanted[:-1]
            and 0 <= weight.shape[-1] - wanted[-1] <= weight.padding
        ):
            self._infos[key] = TensorInfo(shape, self._dtype)
            if transposed:
                self._transposed.add(key)

    def read(self, key: str) -> torch.Tensor:
        if key not in self.packed:
            return self._stored.read(key)
        values = self.packed[key].decode().to(self._read_as)
        shape = self.infos[key].shape
        if key in self._transposed:
            values = values.t()
        if shape not in (values.shape, (values.numel(),)):
            raise BitkilnError(
                f"{key} decodes to the shape {list(values.shape)}, where {list(shape)} is "
                "expected. Download the model again, or use its dense original."
            )
        return values.reshape(shape).contiguous()

    def read_slice(self, key: str, index: int) -> torch.Tensor | None:
        if key not in self.packed:
            return self._stored.read_slice(key, index)
        decode = self.packed[key].decode_slice
        return decode(index).to(self._read_as) if decode else None

    def spans(self, key: str) -> list[Span]:
        parts = self.packed[key].parts if key in self.packed else (key,)
        return [span for part in parts for span in self._stored.spans(part)]

    def chunks(self, key: str) -> Iterator[torch.Tensor]:
        if key not in self.packed:
            return self._stored.chunks(key)
        if (pieces := self.packed[key].decode_chunks) and key not in self._transposed:
            return (piece.to(self._read_as) for piece in pieces())
        return super().chunks(key)

    def sample(self, key: str) -> bytes | None:
        return None if key in self.packed else self._stored.sample(key)
