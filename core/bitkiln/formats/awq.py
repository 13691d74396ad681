"""AWQ in its GEMM layout, the one that is published."""

from collections.abc import Mapping
from typing import Any

import torch

from bitkiln.formats.reading.bits import describe_tile, scale_tiles, unpack_stream
from bitkiln.formats.reading.layer import Layer, layers_with
from bitkiln.formats.reading.packed import Packed, Reader, Unreadable
from bitkiln.records.tensors import FLOATS
from bitkiln.storage.tensors.source import TensorSource

# The position of each of eight neighbouring outputs in its word.
_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def find(config: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if layout != "gemm" or config.get("backend") == "llm-awq":
        raise Unreadable(f"The model is in AWQ's {layout[:40]} layout")
    if (bits := config.get("bits", config.get("w_bit", 4))) != 4:
        raise Unreadable(f"The model is AWQ with {str(bits)[:10]} bits")
    if key := next((key for key in stored.infos if key.endswith("act.scales")), None):
        raise Unreadable(f"The model scales its activations as it runs ({key})")
    return [_weight(layer) for layer in layers_with(stored, "qweight")]


def _weight(layer: Layer) -> Packed:
    inputs, words = layer.shape("qweight", 2, "I32")
    groups, outputs = layer.shape("scales", 2, *FLOATS)
    layer.require(outputs == 8 * words and inputs % groups == 0, "is not laid out as AWQ is")
    layer.expect("qzeros", (groups, words), "I32")
    size = inputs // groups

    def codes(part: str) -> torch.Tensor:
        found = unpack_stream(layer.read(part), 4, outputs)
        return found.view(-1, words, 8)[..., _NIBBLES].flatten(1)

    def decode() -> torch.Tensor:
        return scale_tiles(codes("qweight"), layer.read("scales"), codes("qzeros"), (size, 1)).T

    scheme = f"int4, {describe_tile((1, size)) if groups > 1 else 'per channel'}"
    return layer.weight((outputs, inputs), ("qweight", "qzeros", "scales"), scheme, decode)


READER = Reader("awq", find)
