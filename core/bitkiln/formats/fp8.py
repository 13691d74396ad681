"""FP8 with one scale for each block, row or tensor, as DeepSeek, vLLM and others write it."""

from collections.abc import Mapping
from typing import Any

import torch

from bitkiln.formats.reading.bits import describe_tile, scale_tiles
from bitkiln.formats.reading.layer import Layer, layers_with, positive
from bitkiln.formats.reading.packed import Packed, Reader, Unreadable
from bitkiln.formats.reading.runtime_scales import with_runtime_scales
from bitkiln.storage.tensors.source import TensorSource

_SCALES = ("weight_scale_inv", "weight_scale")


def find(config: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    block = config.get("weight_block_size", [128, 128]) or [1, 1]
    if not isinstance(block, list) or len(block) != 2 or not all(map(positive, block)):
        raise Unreadable("The config's weight_block_size is not two counts")
    found = [
        _weight(layer, name, (block[0], block[1]))
        for name in _SCALES
        for layer in layers_with(stored, name)
    ]
    return with_runtime_scales(found, stored)


def _weight(layer: Layer, name: str, block: tuple[int, int]) -> Packed:
    rows, columns = layer.shape("weight", 2, "F8_E4M3", "F8_E5M2")
    layer.require(not all(map(layer.has, _SCALES)), "has two kinds of scale")
    layer.require(not layer.has("pre_quant_scale"), "scales its inputs as it runs")
    if layer.info(name).numel == 1:
        tile, scales = (rows, columns), "per tensor"
    elif layer.info(name).shape in ((rows,), (rows, 1)):
        tile, scales = (1, columns), "per channel"
    else:
        tile, scales = block, describe_tile(block)
        layer.expect(name, (-(-rows // block[0]), -(-columns // block[1])))

    def decode() -> torch.Tensor:
        # Whatever its name suggests, the scale is a factor. In a byte it is a power of two.
        scale = layer.read(name)
        scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
        return scale_tiles(layer.read("weight"), scale, None, tile)

    return layer.weight((rows, columns), ("weight", name), f"fp8, {scales}", decode)


READER = Reader("fp8", find, ("fbgemm_fp8", "modelopt"), rounds_activations=lambda config: True)
