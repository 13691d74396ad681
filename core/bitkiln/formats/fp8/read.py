"""FP8 with one scale for each block, row or tensor, as DeepSeek, vLLM and others write it."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from bitkiln.formats.reading.bits import describe_tile, look_up_fp4, scale_tiles
from bitkiln.formats.reading.layer import Layer, layers_with, positive
from bitkiln.formats.reading.packed import Packed, Reader, Unreadable
from bitkiln.formats.reading.runtime_scales import with_runtime_scales
from bitkiln.storage.tensors.source import TensorSource

_FP8 = ("F8_E4M3", "F8_E5M2")
_SCALES = ("weight_scale_inv", "weight_scale")


def find(config: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    block = config.get("weight_block_size", [128, 128]) or [1, 1]
    if not isinstance(block, list) or len(block) != 2 or not all(map(positive, block)):
        raise Unreadable("The config's weight_block_size is not two counts")
    found = [
        _weight(layer, name, (block[0], block[1]))
        for name in _SCALES
        for layer in layers_with(stored, name)
        if len(layer.info("weight").shape) != 3
    ]
    # DeepSeek V4 calls its scales this. Other models use the name for ordinary parameters.
    found += [
        _weight(layer, "scale", (block[0], block[1]))
        for layer in layers_with(stored, "scale")
        if layer.has("weight") and layer.info("weight").dtype in (*_FP8, "I8")
    ]
    found += [
        _stack(Layer(stored, key.rpartition(".")[0]), key.rpartition(".")[2], (block[0], block[1]))
        for key, info in stored.infos.items()
        if len(info.shape) == 3 and info.dtype in _FP8
    ]
    return with_runtime_scales(found, stored)


def _weight(layer: Layer, name: str, block: tuple[int, int]) -> Packed:
    if layer.info("weight").dtype == "I8":
        return _fp4(layer, name)
    shape = layer.shape("weight", 2, *_FP8)
    layer.require(not all(map(layer.has, _SCALES)), "has two kinds of scale")
    layer.require(not layer.has("pre_quant_scale"), "scales its inputs as it runs")
    tile, scheme = _tile(layer, name, shape, layer.info(name).shape, block)

    def decode() -> torch.Tensor:
        return _scaled(layer.read("weight"), layer.read(name), tile)

    return layer.weight(shape, ("weight", name), scheme, decode)


def _fp4(layer: Layer, name: str) -> Packed:
    """An FP8 model may have its experts in MXFP4, two weights to a byte."""
    rows, pairs = layer.shape("weight", 2)
    layer.require(pairs % 16 == 0, "is in 4 bits, but not in groups of 32")
    layer.expect(name, (rows, pairs // 16))

    def decode() -> torch.Tensor:
        values = look_up_fp4(layer.read("weight").view(torch.uint8)).view(rows, -1)
        return _scaled(values, layer.read(name), (1, 32))

    return layer.weight((rows, 2 * pairs), ("weight", name), "mxfp4", decode)


def _stack(layer: Layer, name: str, block: tuple[int, int]) -> Packed:
    """All of a layer's experts in one tensor, with their scales stacked likewise."""
    shape = layer.shape(name, 3)
    scale = f"{name}_scale" + "_inv" * layer.has(f"{name}_scale_inv")
    scales = layer.info(scale).shape
    shared = layer.info(scale).numel == 1
    layer.require(shared or scales[0] == shape[0], f"has no {scale} for each expert")
    layer.require(
        scales[1:] != shape[1:2] or shape[1] != shape[2],
        f"does not say whether {scale} is for rows or for columns",
    )
    tile, scheme = _tile(layer, scale, shape[1:], scales[1:], block)

    def decode(expert: int) -> torch.Tensor:
        own = layer.read(scale) if shared else layer.read_slice(scale, expert)
        return _scaled(layer.read_slice(name, expert), own, tile)

    parts = layer.keys(name, scale, f"{name}_input_scale", f"{name}_activation_scale")
    return Packed.stack(f"{layer.name}.{name}", shape, parts, scheme, decode)


def _tile(
    layer: Layer, name: str, shape: tuple[int, ...], scales: tuple[int, ...], block: tuple[int, int]
) -> tuple[tuple[int, int], str]:
    """The weights that share a scale, and the scheme in words."""
    rows, columns = shape
    if math.prod(scales) == 1:
        return (rows, columns), "fp8, per tensor"
    if scales in ((rows,), (rows, 1)):
        return (1, columns), "fp8, per channel"
    if scales == (1, columns):
        return (rows, 1), "fp8, per channel"
    wanted = (-(-rows // block[0]), -(-columns // block[1]))
    layer.require(scales == wanted, f"has a {name} of {list(scales)} in place of {list(wanted)}")
    return block, f"fp8, {describe_tile(block)}"


def _scaled(values: torch.Tensor, scale: torch.Tensor, tile: tuple[int, int]) -> torch.Tensor:
    # Despite the name `scale_inv`, weights are multiplied by it. A uint8 scale is an exponent.
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    return scale_tiles(values, scale, None, tile)


READER = Reader("fp8", find, ("fbgemm_fp8", "modelopt"), rounds_activations=lambda config: True)
