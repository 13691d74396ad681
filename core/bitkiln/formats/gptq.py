"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from bitkiln.formats.reading.bits import describe_tile, scale_columns, unpack_stream
from bitkiln.formats.reading.layer import Layer, layers_with, positive
from bitkiln.formats.reading.packed import Packed, Reader, Unreadable
from bitkiln.records.tensors import FLOATS
from bitkiln.storage.tensors.source import TensorSource

# What each layout subtracts from its zero points before it stores them.
_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
_PARTS = ("qweight", "qzeros", "scales", "g_idx")


def find(config: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if layout not in _ZERO_OFFSETS or config.get("is_marlin_format"):
        raise Unreadable(f"The model is in a GPTQ layout made for one kernel ({layout[:40]})")
    for extra in ("rotation", "adapter"):
        if config.get(extra):
            raise Unreadable(f"The model needs GPTQModel's {extra} as it runs")
    return [
        _weight(layer, config, _ZERO_OFFSETS[layout]) for layer in layers_with(stored, "qweight")
    ]


def _weight(layer: Layer, config: Mapping[str, Any], offset: int) -> Packed:
    """Bits and groups come from the shapes, since a config may set them layer by layer."""
    words, outputs = layer.shape("qweight", 2, "I32")
    groups, zero_words = layer.shape("qzeros", 2, "I32")
    layer.expect("scales", (groups, outputs), *FLOATS)
    bits, spare = divmod(32 * zero_words, outputs)
    layer.require(
        bits in (2, 3, 4, 8) and not spare and 32 * words % bits == 0,
        "is not GPTQ with 2, 3, 4 or 8 bits",
    )
    inputs = 32 * words // bits
    size = positive(config.get("group_size"))
    if not size or -(-inputs // size) != groups:
        size = -(-inputs // groups)
        layer.require(inputs % groups == 0 or layer.has("g_idx"), "has groups of unknown size")
    if layer.has("g_idx"):
        layer.expect("g_idx", (inputs,), "I32", "I64")
    else:
        layer.require(groups == 1 or not config.get("desc_act"), "is reordered but has no g_idx")
    scheme = f"int{bits}, {describe_tile((1, size)) if groups > 1 else 'per channel'}"
    decode = partial(_decode, layer, bits, size, offset)
    return layer.weight((outputs, inputs), _PARTS, scheme, decode)


def _decode(layer: Layer, bits: int, size: int, offset: int) -> torch.Tensor:
    words, scales = layer.read("qweight"), layer.read("scales")
    inputs = 32 * len(words) // bits
    order = (
        layer.read("g_idx") if layer.has("g_idx") else torch.arange(inputs, device="cpu") // size
    )
    layer.require(
        int(order.min()) >= 0 and int(order.max()) < len(scales), "has a g_idx beyond its groups"
    )
    zeros = _zeros(layer.read("qzeros"), bits, scales.shape[1], offset)
    codes = unpack_stream(words.T, bits, inputs)
    return scale_columns(codes, scales.T.contiguous(), zeros.T.contiguous(), order)


def _zeros(words: torch.Tensor, bits: int, count: int, offset: int) -> torch.Tensor:
    if bits == 3:
        return (unpack_stream(words, bits, count) + offset) & 7
    # The offset was subtracted from whole words, so a zero point of 0 borrowed from the next.
    return unpack_stream(words + offset * ((2**32 - 1) // (2**bits - 1)), bits, count)


READER = Reader("gptq", find)
