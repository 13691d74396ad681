"""The models that see, as mlx-vlm names and stores their towers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from bitkiln.formats.mlx.families import WRAPPED

_NESTED = {r"vision_tower\.(vision_model\.)?": "vision_tower.vision_model."}
_QWEN = {r"visual\.": "vision_tower."}


@dataclass(frozen=True)
class Tower:
    text_type: str
    """The usual type of its text model."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """For the start of a path in the base model."""
    in_mlx_lm: bool = True
    """Whether mlx-lm loads the same files, for text."""
    needs_head: bool = False
    """Whether mlx-vlm wants a quantized head even where it is the embedding."""
    plain: bool = False
    """Whether mlx-vlm has only the plainest Llama here, and names it without `model.`."""

    def name(self, path: str) -> str:
        name = path.removeprefix("model.")
        for old, new in self.renames.items():
            name = re.sub(f"^{old}", new, name)
        return name

    def text_name(self, name: str) -> str:
        return WRAPPED + (name.removeprefix("model.") if self.plain else name)


TOWERS = {
    "gemma3": Tower("gemma3_text", _NESTED, needs_head=True),
    "gemma4": Tower("gemma4_text"),
    "gemma4_unified": Tower(
        "gemma4_unified_text",
        {
            r"embed_vision\.(?!multimodal_embedder)": "vision_embedder.",
            r"embed_vision\.multimodal_embedder\.": "embed_vision.",
        },
    ),
    "idefics3": Tower("llama", in_mlx_lm=False, plain=True),
    "smolvlm": Tower("llama", in_mlx_lm=False, plain=True),
    "lfm2_vl": Tower("lfm2", {r"vision_tower\.vision_model\.": "vision_tower."}, in_mlx_lm=False),
    "mistral3": Tower("mistral", _NESTED),
    "qwen2_5_vl": Tower("qwen2", _QWEN),
    "qwen3_vl": Tower("qwen3", _QWEN),
    "qwen3_vl_moe": Tower("qwen3_moe", _QWEN),
    "qwen3_5": Tower("qwen3_5_text", _QWEN),
    "qwen3_5_moe": Tower("qwen3_5_moe_text", _QWEN),
}
