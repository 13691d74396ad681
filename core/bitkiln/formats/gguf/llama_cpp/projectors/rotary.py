"""Towers with rotary positions: Pixtral's, Qwen's and Gemma 4's."""

import math
import re
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from bitkiln.formats.gguf.llama_cpp.families.base import Settings, Shape, Target, indices
from bitkiln.formats.gguf.llama_cpp.pooling import Table
from bitkiln.formats.gguf.llama_cpp.projectors.base import PATCHES, Projector

_CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
_CLIP_DEVIATION = [0.26862954, 0.26130258, 0.27577711]
_DEEPSTACK = re.compile(r"\.deepstack_merger_list\.(\d+)\.(?:linear_)?(.+)")


def _gated(module: str) -> dict[str, str]:
    return {f"{module}.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}


class Pixtral(Projector):
    name = "pixtral"
    model_types = ("mistral3",)
    names: Mapping[str, str] = {
        **{"patch_conv": "v.patch_embd", "ln_pre": "v.pre_ln", "merging_layer": "mm.patch_merger"},
        **{f"linear_{number}": f"mm.{number}" for number in (1, 2)},
        "multi_modal_projector.norm": "mm.input_norm",
    }
    in_blocks: Mapping[str, str] = {
        **{f"attention.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{"attention.o_proj": "attn_out", "attention_norm": "ln1", "ffn_norm": "ln2"},
        **_gated("feed_forward"),
    }
    mean, deviation = _CLIP_MEAN, _CLIP_DEVIATION

    @property
    def _line_break(self) -> int | None:
        number: int | None = self.source.beside.tokenizer.get_vocab().get("[IMG_BREAK]")
        return number

    def obstacle(self) -> str | None:
        if self.config.vision_feature_layer != -1:
            return "it reads another layer of its tower than the last"
        return "it has no token [IMG_BREAK]" if self._line_break is None else super().obstacle()

    def settings(self) -> Settings:
        own = {"spatial_merge_size": self.config.spatial_merge_size}
        return super().settings() | own | {"attention.layer_norm_epsilon": 1e-5}

    def tables(self) -> dict[str, Table]:
        def row() -> Tensor:
            names = self.source.names
            (key,) = names.keys[f"{names.skeleton.language_model}.embed_tokens.weight"]
            found = self.source.tensors.read_slice(key, self._line_break or 0)
            return self.source.tensors.read(key)[self._line_break] if found is None else found

        return {"v.token_embd.img_break": ((self.config.text_config.hidden_size,), row)}

    def arrange(self, target: Target) -> list[Target]:
        rotates = target.kind.endswith(("attn_q", "attn_k"))
        return [target.paired(self.vision.head_dim) if rotates else target]


class Qwen25(Projector):
    name = "qwen2.5vl_merger"
    model_types: tuple[str, ...] = ("qwen2_5_vl",)
    names: Mapping[str, str] = {
        **{"patch_embed.proj": "v.patch_embd", "merger.ln_q": "v.post_ln"},
        **{f"merger.mlp.{number}": f"mm.{number}" for number in (0, 2)},
    }
    in_blocks: Mapping[str, str] = {
        **{"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"},
        **_gated("mlp"),
    }
    mean, deviation = _CLIP_MEAN, _CLIP_DEVIATION

    def obstacle(self) -> str | None:
        vision = self.vision
        if (vision.temporal_patch_size, vision.spatial_merge_size) != (2, 2):
            return "its patches are not of two frames, merged two by two"
        if full := getattr(vision, "fullatt_block_indexes", None):
            if list(full) != list(range(full[0], vision.depth, full[0] + 1)):
                return "its tower's blocks with full attention are not evenly spaced"
            if vision.window_size != 112:
                return "its tower's window is not 112 pixels"
        return super().obstacle()

    def settings(self) -> Settings:
        own = {"image_size": 560, "n_wa_pattern": self.vision.fullatt_block_indexes[0] + 1}
        return super().settings() | own

    def arrange(self, target: Target) -> list[Target]:
        if target.name == PATCHES:
            shape = (*target.shape[:2], *target.shape[3:])
            return [
                Target(name, shape, store=partial(torch.select, dim=2, index=frame))
                for frame, name in enumerate((PATCHES, f"{PATCHES}.1"))
            ]
        if not target.kind.endswith("attn_qkv") or isinstance(self, Qwen3):
            return [target]
        thirds = zip("qkv", indices(3, target.shape[0] // 3), strict=True)
        return [target.taking(target.kind[:-3] + part, rows, 0) for part, rows in thirds]


class Qwen3(Qwen25):
    name = "qwen3vl_merger"
    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    names: Mapping[str, str] = {
        **{"patch_embed.proj": "v.patch_embd", "pos_embed": "v.position_embd"},
        **{"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"},
    }
    in_blocks: Mapping[str, str] = {
        **Qwen25.in_blocks,
        **{"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"},
    }
    mean, deviation = Projector.mean, Projector.deviation

    @property
    def _stacked(self) -> list[int]:
        """The blocks whose output is also added to the text model's first layers."""
        return list(getattr(self.vision, "deepstack_visual_indexes", None) or ())

    def settings(self) -> Settings:
        vision = self.vision
        return Projector.settings(self) | {
            "image_size": math.isqrt(vision.num_position_embeddings) * vision.patch_size,
            "spatial_merge_size": vision.spatial_merge_size,
            "is_deepstack_layers": [block in self._stacked for block in range(vision.depth)],
        }

    def targets(self, path: str, shape: Shape) -> list[Target]:
        if found := _DEEPSTACK.search(path):
            return [Target(f"v.deepstack.{self._stacked[int(found[1])]}.{found[2]}", shape)]
        return super().targets(path, shape)


class Gemma4(Projector):
    name = "gemma4v"
    model_types = ("gemma4",)
    names: Mapping[str, str] = {
        "patch_embedder.input_proj": "v.patch_embd",
        "position_embedding_table": "v.position_embd.weight",
        "embedding_projection": "mm.input_projection",
        **{name: f"v.{name}" for name in ("std_bias", "std_scale")},
    }
    in_blocks: Mapping[str, str] = {
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
        **{"self_attn.o_proj": "attn_out", "input_layernorm": "ln1"},
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
        **_gated("mlp"),
    }
    mean, deviation = [0.0] * 3, [1.0] * 3

    @property
    def activation(self) -> str:
        return str(self.vision.hidden_activation)

    def settings(self) -> Settings:
        return super().settings() | {
            "attention.layer_norm_epsilon": float(self.vision.rms_norm_eps),
            "projector.scale_factor": self.vision.pooling_kernel_size,
        }

    def arrange(self, target: Target) -> list[Target]:
        return [self.as_kernel(target) if target.name == PATCHES else target]
