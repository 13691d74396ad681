"""VPTQ: each column is a run of vectors from a code book, with residuals and outlier columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from bitkiln.formats.reading.bits import unpack_stream, words_for
from bitkiln.formats.reading.layer import Layer, layers_with, positive, section
from bitkiln.formats.reading.packed import Packed, Reader
from bitkiln.records.tensors import FLOATS
from bitkiln.storage.tensors.source import TensorSource

_MAIN, _RESIDUAL, _OUTLIER = "centroids.weight", "res_centroids.weight", "outlier_centroids.weight"
_PARTS = (
    *("indices", _MAIN, _RESIDUAL, _OUTLIER, "outlier_indices"),
    *("perm", "weight_scale", "weight_bias"),
)


@dataclass(frozen=True)
class _Layout:
    outputs: int
    group: int
    """Columns for each code book."""
    length: int
    bits: int
    residual_bits: int
    outlier_length: int


def find(config: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    own, shared = section(config, "config_for_layers"), section(config, "shared_layer_config")
    return [
        _weight(layer, section(own, layer.name) or section(shared, layer.name.rpartition(".")[2]))
        for layer in layers_with(stored, _MAIN)
    ]


def _pair(layer: Layer, settings: Mapping[str, Any], name: str) -> tuple[int, int]:
    """A setting for the outliers and for the other columns; 0 where it is switched off."""
    value = settings.get(name)
    values = [positive(item) for item in value] if isinstance(value, list) else []
    layer.require(len(values) == 2, f"has no {name} in the config")
    return values[0], values[1]


def _weight(layer: Layer, settings: Mapping[str, Any]) -> Packed:
    outlier_length, length = _pair(layer, settings, "vector_lens")
    outlier_entries, entries = _pair(layer, settings, "num_centroids")
    residuals = _pair(layer, settings, "num_res_centroids")[1]
    bits, residual_bits = entries.bit_length() - 1, max(residuals.bit_length() - 1, 0)
    group = positive(settings.get("group_size"))
    layer.require(
        settings.get("vector_quant_dim", "out") == "out"
        and min(length, group, bits) > 0
        and entries.bit_count() == 1 >= residuals.bit_count()
        and bits + residual_bits <= 32,
        "has VPTQ settings that its library does not run",
    )
    books, vectors, _ = layer.shape("indices", 3, "I32")
    layer.expect("indices", (books, vectors, words_for(group, bits + residual_bits)))
    layer.expect(_MAIN, (books, entries * length), *FLOATS)
    outputs, inputs = positive(settings.get("out_features")) or vectors * length, books * group
    layer.require(-(-outputs // length) == vectors, "has indices that do not fit its outputs")
    _expect(layer, _RESIDUAL, residuals > 0, (books, residuals * length), *FLOATS)
    outliers = outlier_length > 1 and outlier_entries > 0
    _expect(layer, _OUTLIER, outliers, (1, outlier_entries * outlier_length), *FLOATS)
    if outliers:
        count = positive(settings.get("outlier_size"))
        shape = (1, -(-outputs // outlier_length), count)
        layer.expect("outlier_indices", shape, "I16", "U16", "F16")
        inputs += count
    _expect(layer, "perm", settings.get("enable_perm", True), (inputs,), "I16", "U16", "F16", "I64")
    for part in ("weight_scale", "weight_bias"):
        _expect(layer, part, settings.get("enable_norm", True), (inputs,), *FLOATS)
    layout = _Layout(outputs, group, length, bits, residual_bits, outlier_length)
    scheme = f"{bits}{f'+{residual_bits}' if residuals else ''} bits for {length} weights"
    return layer.weight((outputs, inputs), _PARTS, scheme, partial(_decode, layer, layout))


def _expect(layer: Layer, part: str, wanted: bool, shape: tuple[int, ...], *dtypes: str) -> None:
    if wanted:
        layer.expect(part, shape, *dtypes)
    else:
        layer.require(not layer.has(part), f"has a {part} that its config switches off")


def _decode(layer: Layer, layout: _Layout) -> torch.Tensor:
    width = layout.bits + layout.residual_bits
    codes = unpack_stream(layer.read("indices"), width, layout.group).long()
    weight = _columns(layer.read(_MAIN), codes & (2**layout.bits - 1), layout.length)
    if layer.has(_RESIDUAL):
        weight += _columns(layer.read(_RESIDUAL), codes >> layout.bits, layout.length)
    weight = weight[: layout.outputs]
    if layer.has(_OUTLIER):
        books, codes = layer.read(_OUTLIER), _unsigned(layer.read("outlier_indices"))
        layer.require(
            int(codes.max()) < books.numel() // layout.outlier_length, "has a wrong outlier index"
        )
        first = _columns(books, codes, layout.outlier_length)[: layout.outputs]
        weight = torch.cat([first, weight], 1)
    if layer.has("perm"):
        weight = weight[:, _unsigned(layer.read("perm")).argsort()]
    if layer.has("weight_scale"):
        weight = weight * layer.read("weight_scale") + layer.read("weight_bias")
    return weight


def _columns(books: torch.Tensor, codes: torch.Tensor, length: int) -> torch.Tensor:
    """Codes are [books, vectors, columns]; each book's columns lie side by side."""
    pairs = zip(books.unflatten(1, (-1, length)), codes, strict=True)
    return torch.cat([book[own].transpose(1, 2).flatten(0, 1) for book, own in pairs], 1)


def _unsigned(indices: torch.Tensor) -> torch.Tensor:
    """16-bit indices are unsigned, whatever dtype carries them."""
    return indices.view(torch.uint16).long() if indices.element_size() == 2 else indices


READER = Reader("vptq", find)
