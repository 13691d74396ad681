"""Reading bitsandbytes' 4-bit and 8-bit weights, whose settings are stored with each tensor."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from bitkiln.formats.reading.bits import look_up_nibbles
from bitkiln.formats.reading.layer import Layer, layers_with, positive
from bitkiln.formats.reading.packed import Packed, Reader
from bitkiln.records.tensors import FLOATS
from bitkiln.records.types import BITSANDBYTES
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import parse_json

# The library ignores the quant_map in the file and takes these.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * step / 12 for sign in (1, -1) for step in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_VALUES = {"nf4": _NF4, "fp4": _FP4}
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_STATE = "quant_state.bitsandbytes__"
_SCALES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def find(config: Mapping[str, Any], stored: TensorSource) -> list[Packed]:
    found = [_four_bit(w, kind) for kind in _VALUES for w in layers_with(stored, _STATE + kind)]
    return found + [_eight_bit(layer) for layer in layers_with(stored, "SCB")]


def rounds_activations(config: Mapping[str, Any]) -> bool:
    return bool(config.get("load_in_8bit"))


def _four_bit(weight: Layer, kind: str) -> Packed:
    """These tensors' keys start with the weight's whole key, and not with its module's."""
    weight.require(weight.name in weight.stored.infos, "has a quant state but no codes")
    nested = weight.has("nested_absmax")
    weight.shape("absmax", 1, *(["U8"] if nested else FLOATS))
    if nested:
        weight.shape("nested_absmax", 1, *FLOATS)
        weight.expect("nested_quant_map", (256,), *FLOATS)
    count = 2 * weight.stored.infos[weight.name].nbytes
    parts = (weight.name, *weight.keys(*_SCALES, _STATE + kind))
    scheme = f"{kind}, nested scales" if nested else kind
    return Packed(weight.name, (count,), parts, scheme, partial(_decode_4, weight, kind), 1)


def _decode_4(weight: Layer, kind: str) -> torch.Tensor:
    text = weight.read(_STATE + kind).view(torch.uint8).numpy().tobytes()
    state = parse_json(text, f"The quant state of {weight.name}")
    shape, block = state.get("shape"), positive(state.get("blocksize"))
    shape = [positive(side) for side in shape] if isinstance(shape, list) else [0]
    count, scales = math.prod(shape), _scales(weight, state)
    data = weight.stored.read(weight.name).flatten().view(torch.uint8)
    weight.require(
        state.get("quant_type") == kind
        and str(state.get("dtype")) in _DTYPES
        and 0 < -(-count // 2) == len(data)
        and block > 0
        and len(scales) == -(-count // block),
        "has a quant state that does not fit its tensors",
    )
    values = torch.tensor(_VALUES[kind], dtype=torch.float32, device="cpu")
    values = _scale_blocks(look_up_nibbles(data, values, high_first=True)[:count], scales, block)
    return values.to(_DTYPES[state["dtype"]]).view(shape)


def _scales(weight: Layer, state: Mapping[str, Any]) -> torch.Tensor:
    absmax = weight.read("absmax")
    if not weight.has("nested_absmax"):
        return absmax.float()
    outer, block = weight.read("nested_absmax").float(), positive(state.get("nested_blocksize"))
    offset = state.get("nested_offset")
    weight.require(
        isinstance(offset, int | float) and block > 0 and len(outer) == -(-len(absmax) // block),
        "has nested scales that do not fit its quant state",
    )
    inner = weight.read("nested_quant_map").float()[absmax.int()]
    return _scale_blocks(inner, outer, block).add_(state["nested_offset"])


def _scale_blocks(values: torch.Tensor, scales: torch.Tensor, block: int) -> torch.Tensor:
    whole = len(values) // block
    if whole:
        values[: whole * block].view(whole, block).mul_(scales[:whole, None])
    values[whole * block :].mul_(scales[-1])
    return values


def _eight_bit(layer: Layer) -> Packed:
    shape = layer.shape("weight", 2, "I8")
    layer.expect("SCB", shape[:1], *FLOATS)
    return layer.weight(
        shape, ("weight", "SCB", "weight_format"), "int8", partial(_decode_8, layer)
    )


def _decode_8(layer: Layer) -> torch.Tensor:
    if layer.has("weight_format"):
        layer.require(
            not layer.read("weight_format").any(), "is stored in the tile order of one kind of GPU"
        )
    return layer.read("weight").float().mul_(layer.read("SCB").float()[:, None]).mul_(1 / 127)


READER = Reader(BITSANDBYTES, find, ("bitsandbytes_4bit", "bitsandbytes_8bit"), rounds_activations)
