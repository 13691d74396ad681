"""Experts in MXFP4, as gpt-oss is published."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from bitkiln.formats.reading.bits import look_up_fp4
from bitkiln.formats.reading.layer import Layer
from bitkiln.formats.reading.packed import Packed, Reader, Unpacked
from bitkiln.storage.tensors.source import TensorSource

if TYPE_CHECKING:
    # It imports transformers, which reading a checkpoint does without.
    from bitkiln.formats.reading.source import Model

SCHEME = "mxfp4"
COPIED = "already in MXFP4, and copied exactly"


def find(config: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    keys = (key.removesuffix("_blocks") for key in stored.infos if key.endswith("_blocks"))
    return [_stack(Layer(stored, key.rpartition(".")[0]), key.rpartition(".")[2]) for key in keys]


def _stack(layer: Layer, name: str) -> Packed:
    codes, scales = parts = f"{name}_blocks", f"{name}_scales"
    experts, outputs, blocks, _ = layer.shape(codes, 4, "U8")
    layer.expect(codes, (experts, outputs, blocks, 16))
    layer.expect(scales, (experts, outputs, blocks), "U8")

    def decode(expert: int) -> torch.Tensor:
        values = look_up_fp4(layer.read_slice(codes, expert)).view(-1, 32)
        values *= (layer.read_slice(scales, expert).float() - 127).exp2().view(-1, 1)
        return values.view(outputs, -1).T

    shape = (experts, 32 * blocks, outputs)
    return Packed.stack(f"{layer.name}.{name}", shape, layer.keys(*parts), SCHEME, decode)


def published(source: "Model") -> dict[str, tuple[str, ...]]:
    """The stored codes and scales of each stack that a format with MXFP4 can copy."""
    tensors, merged = source.checkpoint.tensors, source.tensors
    if source.checkpoint.format != SCHEME or not isinstance(tensors, Unpacked):
        return {}
    return {key: w.parts for key, w in tensors.packed.items() if not merged.is_edited(key)}


def is_all_published(source: "Model") -> bool:
    tensors = source.checkpoint.tensors
    return isinstance(tensors, Unpacked) and tensors.packed.keys() == published(source).keys()


READER = Reader(SCHEME, find)
