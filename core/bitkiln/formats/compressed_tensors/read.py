"""compressed-tensors' packed, integer and float weights, in the library's own arithmetic."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bitkiln.formats.compressed_tensors.bitmask import Expanded
from bitkiln.formats.compressed_tensors.groups import Group, choose, weight_groups
from bitkiln.formats.compressed_tensors.interleaved import from_vllm
from bitkiln.formats.reading import bits as codes
from bitkiln.formats.reading.layer import Layer, layers_with, section
from bitkiln.formats.reading.packed import Packed, Reader, Unreadable, View
from bitkiln.formats.reading.runtime_scales import with_runtime_scales
from bitkiln.records.tensors import FLOATS
from bitkiln.records.types import COMPRESSED
from bitkiln.storage.tensors.source import TensorSource

_FORMATS = (
    *("dense", "mixed-precision", "pack-quantized", "int-quantized", "float-quantized"),
    *("naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    *("sparse-bitmask", "sparse-24-bitmask"),
)
_PARTS = (
    *("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape"),
    *("weight_g_idx", "weight_global_scale"),
)


def find(config: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    _check_config(config)
    groups, expanded = weight_groups(config), Expanded(stored)
    found = dict(expanded.packed)
    for layer in layers_with(expanded, "weight_scale"):
        weight = _quantized(layer, groups)
        if sparse := expanded.packed.get(weight.key):
            parts = (*sparse.parts, *(part for part in weight.parts if part != weight.key))
            scheme = f"{weight.scheme}, {sparse.scheme}"
            weight = replace(weight, parts=parts, scheme=scheme, padding=sparse.padding)
        found[weight.key] = weight
    for key, sparse in expanded.packed.items():
        if found[key] is sparse and expanded.infos[key].dtype not in FLOATS:
            raise Unreadable(f"{key} is quantized but has no weight_scale")
    return with_runtime_scales(list(found.values()), stored)


def view(config: Mapping[str, Any], quantization: Mapping[str, Any], stored: TensorSource) -> View:
    named = from_vllm(stored)
    return View(dict(config), named, find(quantization, named))


def rounds_activations(config: Mapping[str, Any]) -> bool:
    groups = section(config, "config_groups")
    return bool(config.get("kv_cache_scheme")) or any(
        section(groups, name).get(side)
        for name in groups
        for side in ("input_activations", "output_activations")
    )


def packs_weights(config: Mapping[str, Any]) -> bool:
    """False for a model that is only pruned, or whose cache alone is quantized."""
    sparse = section(config, "sparsity_config").get("format", config.get("format"))
    return bool(weight_groups(config)) or str(sparse).startswith("sparse")


def _check_config(config: Mapping[str, Any]) -> None:
    groups = section(config, "config_groups")
    for part in (config, section(config, "sparsity_config"), *(section(groups, g) for g in groups)):
        if (name := part.get("format")) and name not in _FORMATS:
            raise Unreadable(f"The model is in compressed-tensors' {str(name)[:40]} layout")
    transforms = section(section(config, "transform_config"), "config_groups")
    for name in transforms:
        steps = section(transforms, name).get("apply")
        # A rotation that is folded into the weights on both sides leaves an ordinary model.
        if not isinstance(steps, list) or not all(
            isinstance(step, dict) and step.get("location") in ("weight_input", "weight_output")
            for step in steps
        ):
            raise Unreadable("The model rotates its activations as it runs (transform_config)")


def _quantized(layer: Layer, groups: list[Group]) -> Packed:
    if not layer.has("weight_packed"):
        return _plain(layer, groups)
    if layer.info("weight_packed").dtype == "U8":
        return _fp4(layer, groups)
    return _packed(layer, groups)


def _fits(layer: Layer, group: Group, kind: str, shape: tuple[int, ...]) -> bool:
    scale, wanted = layer.info("weight_scale"), group.scales(shape)
    return (
        group.kind == kind
        and (scale.shape == wanted or scale.numel == 1 == math.prod(wanted))
        and (group.symmetric or layer.has("weight_zero_point"))
    )


def _scheme(group: Group) -> str:
    name = f"{'int' if group.kind == 'int' else 'fp'}{group.bits}"
    scales = {"tensor": "per tensor", "channel": "per channel"}.get(group.strategy)
    scales = scales or codes.describe_tile(group.size)
    return f"{name}, {scales}" + ("" if group.symmetric else ", asymmetric")


def _plain(layer: Layer, groups: list[Group]) -> Packed:
    layer.require(
        layer.info("weight").dtype not in FLOATS, "has scales, but its weight is not yet rounded"
    )
    shape = layer.shape("weight", 2, "I8", "F8_E4M3", "F8_E5M2")
    kind = "int" if layer.info("weight").dtype == "I8" else "float"
    group = choose(layer, groups, lambda group: _fits(layer, group, kind, shape))

    def decode() -> torch.Tensor:
        zero = None if group.symmetric else layer.read("weight_zero_point")
        return _scaled(layer, group, layer.read("weight"), zero)

    return layer.weight(shape, _PARTS, _scheme(group), decode)


def _packed(layer: Layer, groups: list[Group]) -> Packed:
    rows, words = layer.shape("weight_packed", 2, "I32")
    if layer.has("weight_shape"):
        layer.expect("weight_shape", (2,), "I64", "I32")
    across = (1, *layer.info("weight_scale").shape)[-1]

    def width(group: Group) -> int:
        if group.size[0] == 1 and group.size[1] and across:
            return across * group.size[1]
        return words * 32 // group.bits

    def fits(group: Group) -> bool:
        columns = width(group)
        layouts = (codes.words_for(columns, group.bits), _whole_words(columns, group.bits))
        return words in layouts and _fits(layer, group, "int", (rows, columns))

    group = choose(layer, groups, fits)
    shape = (rows, width(group))
    padding = max(shape[1] - (words - 1) * (32 // group.bits) - 1, 0)
    decode = partial(_decode_packed, layer, group, shape)
    return layer.weight(shape, _PARTS, _scheme(group), decode, padding)


def _decode_packed(layer: Layer, group: Group, shape: tuple[int, int]) -> torch.Tensor:
    rows, columns = layer.read("weight_shape").tolist() if layer.has("weight_shape") else shape
    layer.require(
        rows == layer.info("weight_packed").shape[0] and columns > 0, "has a wrong weight_shape"
    )
    values = _integers(layer, layer.read("weight_packed"), group.bits, columns)
    zero = None if group.symmetric else layer.read("weight_zero_point")
    if zero is not None and zero.dtype == torch.int32 and zero.ndim == 2:
        zero = _integers(layer, zero.T, group.bits, rows).T
    return _scaled(layer, group, values, zero)


def _whole_words(count: int, bits: int) -> int:
    """Unpack an earlier layout, in which no code crosses a word boundary."""
    return -(-count // (32 // bits))


def _integers(layer: Layer, words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    if words.shape[1] == codes.words_for(count, bits):
        unsigned = codes.unpack_stream(words, bits, count)
    else:
        layer.require(words.shape[1] == _whole_words(count, bits), "has a wrong weight_shape")
        unsigned = codes.unpack_stream(words[..., None], bits, 32 // bits).flatten(1)[:, :count]
    return unsigned.sub_(2 ** (bits - 1)).view(torch.int8)


def _fp4(layer: Layer, groups: list[Group]) -> Packed:
    rows, pairs = layer.shape("weight_packed", 2, "U8")
    shape = (rows, 2 * pairs)
    group = choose(
        layer, groups, lambda g: g.bits == 4 and g.symmetric and _fits(layer, g, "float", shape)
    )
    powers = layer.info("weight_scale").dtype == "U8"
    if not powers:
        layer.require(layer.info("weight_global_scale").numel == 1, "has several global scales")

    def decode() -> torch.Tensor:
        values = codes.look_up_fp4(layer.read("weight_packed"))
        # The library gives bf16 here whatever the model's dtype.
        return _scaled(layer, group, values.view(shape), None).bfloat16()

    return layer.weight(shape, _PARTS, "mxfp4" if powers else "nvfp4", decode)


def _scaled(
    layer: Layer, group: Group, values: torch.Tensor, zero: torch.Tensor | None
) -> torch.Tensor:
    scale, grid = layer.read("weight_scale"), group.scales(values.shape)
    layer.require(
        scale.numel() == math.prod(grid) and (zero is None or zero.numel() == scale.numel()),
        "has scales or zero points that do not fit its weight",
    )
    if scale.dtype == torch.uint8:
        scale = 2.0 ** (scale.int() - 127).bfloat16()
    elif scale.element_size() == 1:
        scale = scale.bfloat16()
    if layer.has("weight_global_scale"):
        scale = scale / layer.read("weight_global_scale")
    if layer.has("weight_g_idx") and (order := layer.read("weight_g_idx")).min() >= 0:
        layer.require(
            order.shape == values.shape[1:] and group.size[0] == 1 and int(order.max()) < grid[1],
            "has a weight_g_idx that does not fit its groups",
        )
        return codes.scale_columns(values, scale, zero, order)
    return codes.scale_tiles(values, scale, zero, group.tile(values.shape))


READER = Reader(
    COMPRESSED,
    find,
    ("compressed_tensors", "sparseml"),
    rounds_activations,
    packs_weights,
    view=view,
)
