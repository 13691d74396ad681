"""FP8 with one scale for each block, as DeepSeek, Qwen and transformers write it."""

from collections.abc import Mapping
from typing import Any

import torch

from bitkiln.formats.reading.bits import describe_tile, scale_tiles
from bitkiln.formats.reading.layer import Layer, layers_with, positive
from bitkiln.formats.reading.packed import Packed, Reader, Unreadable
from bitkiln.formats.reading.runtime_scales import with_runtime_scales
from bitkiln.storage.tensors.source import TensorSource

_SCALE = "weight_scale_inv"


def find(config: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    block = config.get("weight_block_size", [128, 128]) or [1, 1]
    if not isinstance(block, list) or len(block) != 2 or not all(map(positive, block)):
        raise Unreadable("The config's weight_block_size is not two counts")
    found = [_weight(layer, (block[0], block[1])) for layer in layers_with(stored, _SCALE)]
    return with_runtime_scales(found, stored)


def _weight(layer: Layer, block: tuple[int, int]) -> Packed:
    rows, columns = layer.shape("weight", 2, "F8_E4M3", "F8_E5M2")
    if layer.info(_SCALE).numel == 1:
        tile, scales = (rows, columns), "per tensor"
    else:
        tile, scales = block, describe_tile(block)
        layer.expect(_SCALE, (-(-rows // block[0]), -(-columns // block[1])))

    def decode() -> torch.Tensor:
        # Whatever its name suggests, the scale is a factor. In a byte it is a power of two.
        scale = layer.read(_SCALE)
        scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
        return scale_tiles(layer.read("weight"), scale, None, tile)

    return layer.weight((rows, columns), ("weight", _SCALE), f"fp8, {scales}", decode)


READER = Reader("fp8", find, rounds_activations=lambda config: True)
