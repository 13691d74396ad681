"""AQLM: each small tile of a weight is the sum of one vector from each code book."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from bitkiln.formats.reading.layer import Layer, layers_with
from bitkiln.formats.reading.packed import Packed, Reader
from bitkiln.records.tensors import FLOATS
from bitkiln.storage.tensors.source import TensorSource


def find(config: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    return [_weight(layer) for layer in layers_with(stored, "codebooks")]


def _weight(layer: Layer) -> Packed:
    books, entries, height, width = layer.shape("codebooks", 4, *FLOATS)
    down, across, used = layer.shape("codes", 3, "I8", "I16", "I32")
    layer.require(used == books and entries.bit_count() == 1, "has codes that fit no code book")
    layer.expect("scales", (down, 1, 1, 1), *FLOATS)
    scheme = f"{books}x{entries.bit_length() - 1} bits for {height * width} weights"
    parts = ("codes", "codebooks", "scales")
    return layer.weight((down * height, across * width), parts, scheme, partial(_decode, layer))


def _decode(layer: Layer) -> torch.Tensor:
    books = layer.read("codebooks").float()
    # Codes are stored signed.
    codes = layer.read("codes").int() & (books.shape[1] - 1)
    tiles = books[0][codes[..., 0]]
    for index in range(1, len(books)):
        tiles += books[index][codes[..., index]]
    return tiles.mul_(layer.read("scales").float()).transpose(1, 2).flatten(2).flatten(0, 1)


READER = Reader("aqlm", find)
