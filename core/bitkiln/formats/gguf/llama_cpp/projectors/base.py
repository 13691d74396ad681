"""A vision tower and its projector, as the second file that llama.cpp sees with."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bitkiln.formats.gguf.llama_cpp.families.base import Settings, Shape, Target
from bitkiln.formats.gguf.llama_cpp.pooling import Table
from bitkiln.formats.reading.source import Model

PATCHES = "v.patch_embd.weight"
_BLOCK = re.compile(r"\.(?:layers|blocks)\.(\d+)\.(.+)")
_IN_FP32 = re.compile(r"_embd|ln\d?\.|norm")


class Projector:
    """A SigLIP tower. Subclasses add their projector, and say where their tower differs."""

    name: str
    """llama.cpp's name for it."""
    model_types: tuple[str, ...]
    names: Mapping[str, str] = {
        "embeddings.patch_embedding": "v.patch_embd",
        "embeddings.position_embedding": "v.position_embd",
        "post_layernorm": "v.post_ln",
    }
    """By the end of a module's or a tensor's path."""
    in_blocks: Mapping[str, str] = {
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
        **{"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"},
    }
    mean, deviation = [0.5] * 3, [0.5] * 3
    """For a model whose processor states none."""

    def __init__(self, source: Model) -> None:
        self.source, self.config = source, source.skeleton.config
        self.vision = self.config.vision_config
        beside = source.beside
        self.processor = beside.json("preprocessor_config.json")
        self.processor |= beside.json("processor_config.json").get("image_processor") or {}

    def obstacle(self) -> str | None:
        """What llama.cpp would compute differently from transformers."""
        known = self.activation.startswith(("gelu", "silu"))
        return None if known else f"its tower's activation is {self.activation[:40]}"

    @property
    def activation(self) -> str:
        return str(self.vision.hidden_act)

    def metadata(self) -> dict[str, Any]:
        return {
            "general.type": "mmproj",
            "clip.has_vision_encoder": True,
            "clip.projector_type": self.name,
            f"clip.use_{self.activation[:4]}": True,
            **{f"clip.vision.{key}": value for key, value in self.settings().items()},
        }

    def settings(self) -> Settings:
        vision, processor = self.vision, self.processor
        return {
            "image_size": getattr(vision, "image_size", None) or 224,
            "patch_size": vision.patch_size,
            "embedding_length": vision.hidden_size,
            "feed_forward_length": vision.intermediate_size,
            "block_count": getattr(vision, "depth", None) or vision.num_hidden_layers,
            "attention.head_count": getattr(vision, "num_heads", None)
            or vision.num_attention_heads,
            "attention.layer_norm_epsilon": float(getattr(vision, "layer_norm_eps", 1e-6)),
            "projection_dim": self.config.text_config.hidden_size,
            "image_mean": list(map(float, processor.get("image_mean") or self.mean)),
            "image_std": list(map(float, processor.get("image_std") or self.deviation)),
        }

    def tables(self) -> dict[str, Table]:
        """Tensors that are no parameter of the tower."""
        return {}

    def targets(self, path: str, shape: Shape) -> list[Target]:
        """Empty for a parameter that pictures do not pass through."""
        module, _, ending = path.rpartition(".")
        if "audio" in path or ".head." in path:
            return []
        if block := _BLOCK.search(module):
            name = self.in_blocks.get(block[2].removesuffix(".linear"))
            name = name and f"v.blk.{block[1]}.{name}.{ending}"
        else:
            whole = (new for old, new in self.names.items() if path.endswith(f".{old}"))
            parts = (
                f"{new}.{ending}" for old, new in self.names.items() if module.endswith(f".{old}")
            )
            name = next(whole, None) or next(parts, None)
        return self.arrange(Target(name, shape or (1,))) if name else []

    def arrange(self, target: Target) -> list[Target]:
        return [target]

    def as_kernel(self, target: Target) -> Target:
        """A matrix over a patch's pixels, as the convolution that llama.cpp applies."""
        rows, side = target.shape[0], self.vision.patch_size
        return replace(
            target,
            shape=(rows, 3, side, side),
            store=lambda values: values.view(rows, side, side, 3).permute(0, 3, 1, 2),
        )


def dtype_of(target: Target) -> str:
    return "F32" if len(target.shape) < 2 or _IN_FP32.search(target.name) else "F16"
