"""Where a denoiser's tensors lie in its maker's checkpoint, which is what ComfyUI loads.

diffusers converts only the other way. So its converter is given a checkpoint that makes up each
tensor that it asks for, filled with row numbers, and its output shows where each row came from.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitkiln.compat.diffusers import single_file_converter
from bitkiln.model.diffusion import DiffusionSkeleton

# The converter of Flux splits a tensor into parts of fixed sizes, which add up to this.
_ROWS = 7 * 3072
_BLOCK = re.compile(r"(single_)?transformer_blocks\.(\d+)\.")
# Wan's converter only replaces words in the keys that it is given, so it cannot be asked for any.
_WAN = {
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"condition_embedder\.image_embedder\.": "img_emb.proj.",
    r"proj\.norm1": "proj.0",
    r"proj\.ff\.net\.0\.proj": "proj.1",
    r"proj\.ff\.net\.2": "proj.3",
    r"proj\.norm2": "proj.4",
    r"^scale_shift_table": "head.modulation",
    r"^proj_out": "head.head",
    "scale_shift_table": "modulation",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"add_([kv])_proj": r"\1_img",
    "norm_added_k": "norm_k_img",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    "norm2": "norm3",
}


@dataclass(frozen=True)
class Place:
    name: str
    row: int
    """Its first one in that tensor, which may hold other layers too."""
    swapped: bool
    """Whether its two halves change places."""


@dataclass(frozen=True)
class Original:
    architecture: str
    """As ComfyUI-GGUF names it."""
    hints: Callable[[Iterable[str]], Iterable[str]]
    """From diffusers' keys, the original ones by which the converter tells what the model has."""


def _flux(keys: Iterable[str]) -> Iterable[str]:
    for key in keys:
        if block := _BLOCK.match(key):
            yield f"{'single' if block[1] else 'double'}_blocks.{block[2]}.hint"
        elif "guidance" in key:
            yield "guidance.hint"


def _sd3(keys: Iterable[str]) -> Iterable[str]:
    yield "context_embedder.weight"
    for key in keys:
        if block := _BLOCK.match(key):
            marks = "attn2." * (".attn2." in key) + "ln_q." * (".norm_q." in key)
            yield f"joint_blocks.{block[2]}.{marks}hint"


def _wan(keys: Iterable[str]) -> Iterable[str]:
    for key in keys:
        for ours, theirs in _WAN.items():
            key = re.sub(ours, theirs, key)
        yield key


ORIGINALS = {
    "FluxTransformer2DModel": Original("flux", _flux),
    "SD3Transformer2DModel": Original("sd3", _sd3),
    "QwenImageTransformer2DModel": Original("qwen_image", list),
    "WanTransformer3DModel": Original("wan", _wan),
}


class _MadeUp(dict[str, Tensor]):
    def __init__(self, keys: Iterable[str]) -> None:
        self.names: list[str] = []
        super().__init__({key: self.__missing__(key) for key in dict.fromkeys(keys)})

    def __missing__(self, key: str) -> Tensor:
        self.names.append(key)
        first = _ROWS * (len(self.names) - 1)
        return torch.arange(first, first + _ROWS, dtype=torch.int32, device="cpu")

    def pop(self, key: str, *_: Any) -> Tensor:
        return super().pop(key) if key in self else self[key]


def places_of(skeleton: DiffusionSkeleton) -> dict[str, Place] | None:
    """By diffusers' key. None unless the converter gives exactly this model's tensors."""
    if not (original := ORIGINALS.get(skeleton.architecture)):
        return None
    checkpoint = _MadeUp(original.hints(skeleton.tensors))
    rows = single_file_converter(skeleton.architecture)(checkpoint=checkpoint)
    if rows.keys() != skeleton.tensors.keys():
        return None
    places, filled = {}, dict[str, int]()
    for key in sorted(rows, key=lambda key: int(rows[key].min())):
        name = checkpoint.names[int(rows[key][0]) // _ROWS]
        places[key] = Place(name, filled.get(name, 0), bool(rows[key][0] > rows[key][-1]))
        filled[name] = places[key].row + len(skeleton.tensors[key])
    return places


def original_shapes(
    places: Mapping[str, Place], tensors: Mapping[str, Tensor]
) -> dict[str, tuple[int, ...]]:
    return {
        p.name: (p.row + len(tensors[key]), *tensors[key].shape[1:]) for key, p in places.items()
    }
