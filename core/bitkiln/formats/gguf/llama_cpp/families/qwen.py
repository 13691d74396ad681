"""Qwen 2, 3 and 3.5, dense and with experts."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.gguf.llama_cpp.families.base import (
    Family,
    Settings,
    Shape,
    Target,
    expert_counts,
    experts,
    indices,
    shared_expert,
)
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.model.attention import even_head_size, full_period

_SECTIONS = "rope.dimension_sections"
_DRAFT = re.compile(r"(?:model\.)?mtp\.(?:layers\.(\d+)\.)?(.+)")
_DRAFT_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


class Qwen2(Family):
    architecture = "qwen2"
    model_types = ("qwen2",)

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return super().fixed() | {"head_dim": (even_head_size(self.config), None)}


class Qwen3(Family):
    architecture = "qwen3"
    model_types = ("qwen3",)

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return super().fixed() | {"attention_bias": (False,)}


class _Experts(Family):
    names: Mapping[str, str] = {
        **Family.names,
        **experts("mlp.experts"),
        **shared_expert("mlp.shared_expert"),
        "mlp.gate": "ffn_gate_inp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    }
    splits_experts = True
    normalizes = True
    """Whether llama.cpp makes the chosen experts' weights add up to one."""

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        everywhere: Settings = {"decoder_sparse_step": (1,), "mlp_only_layers": ([], None)}
        return super().fixed() | everywhere | {"norm_topk_prob": (self.normalizes,)}

    def feed_forward(self) -> int:
        config = self.config
        return int(getattr(config, "intermediate_size", None) or config.moe_intermediate_size)

    def settings(self) -> Settings:
        config = self.config
        settings = super().settings() | expert_counts(
            config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        )
        if any(".shared_expert." in path for path in self.skeleton.linears):
            settings["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
        return settings

    def arrange(self, target: Target) -> list[Target]:
        return super().arrange(target.squeezed() if target.kind == "ffn_gate_inp_shexp" else target)

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        config = super().read(file) | {"moe_intermediate_size": file["expert_feed_forward_length"]}
        if shared := file.maybe("expert_shared_feed_forward_length"):
            config["shared_expert_intermediate_size"] = shared
        return config


class Qwen2Moe(_Experts, Qwen2):
    architecture = "qwen2moe"
    model_types = ("qwen2_moe",)
    needs_head = True
    normalizes = False

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        return super().read(file) | {"qkv_bias": file.has_tensor("attn_q.bias")}


class Qwen3Moe(_Experts, Qwen3):
    architecture = "qwen3moe"
    model_types = ("qwen3_moe",)


class Qwen35(Qwen3):
    architecture = "qwen35"
    model_types = ("qwen3_5_text",)
    names: Mapping[str, str] = {
        **Family.names,
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
    }
    ropes = ()
    partial_rope, period = True, 4

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return super().fixed() | {"linear_value_head_dim": (self.config.linear_key_head_dim,)}

    def settings(self) -> Settings:
        config, settings = self.config, super().settings()
        return settings | {
            _SECTIONS: _sections(self.rope, settings["rope.dimension_count"] // 2),
            "full_attention_interval": full_period(self.config, 4),
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }

    def arrange(self, target: Target) -> list[Target]:
        kind, size = target.kind, self.config.linear_value_head_dim
        if kind.endswith("_norm") and kind != "ssm_norm":
            target = target.plus_one()
        elif kind == "ssm_conv1d":
            target = target.squeezed()
        elif kind == "ssm_a":
            target = target.negated_exp()
        if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            target = replace(target, rows=self._tiled(target.shape[0], 1))
        elif kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            target = replace(target, rows=self._tiled(target.shape[0], size))
        elif kind == "ssm_out":
            target = replace(target, columns=self._tiled(target.shape[1], size))
        return super().arrange(target)

    def draft_targets(self, key: str, shape: Shape) -> list[Target]:
        if not (found := _DRAFT.fullmatch(key)):
            return []
        if found[1]:
            return self.targets(f"layers.{self.layers + int(found[1])}.{found[2]}", shape)
        if not (name := _DRAFT_NAMES.get(found[2].removesuffix(".weight"))):
            return []
        target = Target(f"blk.{self.layers}.nextn.{name}.weight", shape)
        return [target.plus_one() if "norm" in name else target]

    def _tiled(self, count: int, size: int) -> Tensor | None:
        """Reorder the value heads, which come last: every key head's first, then its second."""
        keys, values = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        if keys == values:
            return None
        start = count - values * size
        tiled = indices(keys, values // keys, size).transpose(0, 1).flatten()
        return torch.cat([indices(start), start + tiled])

    @classmethod
    def read_rest(cls, file: FileSettings) -> Config:
        """transformers reads all of it. The tensors' names repeat these two settings."""
        file.asked |= {"attention.recurrent_layers", "nextn_predict_layers"}
        return {}


class Qwen35Moe(_Experts, Qwen35):
    architecture = "qwen35moe"
    model_types = ("qwen3_5_moe_text",)
    names: Mapping[str, str] = {**_Experts.names, **Qwen35.names}


class Qwen3Next(_Experts, Qwen35):
    architecture = "qwen3next"
    model_types = ("qwen3_next",)
    transformers_table = "llama"
    names: Mapping[str, str] = {
        **Qwen35Moe.names,
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
    }
    own: Mapping[str, str] = {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
    }

    def settings(self) -> Settings:
        return {key: value for key, value in super().settings().items() if key != _SECTIONS}

    def arrange(self, target: Target) -> list[Target]:
        if target.kind != "ssm_in":
            return super().arrange(target)
        # Each key head has its query, its key, its values and their gates side by side.
        config, size = self.config, self.config.linear_key_head_dim
        heads = indices(config.linear_num_key_heads, target.shape[0] // config.linear_num_key_heads)
        values = heads.shape[1] // 2 - size
        *mixed, gates = (part.flatten() for part in heads.split([size, size, values, values], 1))
        return [
            target.taking("attn_qkv", torch.cat(mixed), 0),
            target.taking("attn_gate", gates, 0),
        ]

    def draft_targets(self, key: str, shape: Shape) -> list[Target]:
        return []

    def _tiled(self, count: int, size: int) -> None:
        return None

    @classmethod
    def read_rest(cls, file: FileSettings) -> Config:
        period, heads = file.maybe("full_attention_interval", 4), file["ssm.time_step_rank"]
        full = (number % period == 0 for number in range(1, file["block_count"] + 1))
        return super(Qwen35, cls).read_rest(file) | {
            "layer_types": ["full_attention" if own else "linear_attention" for own in full],
            "linear_value_head_dim": file["ssm.inner_size"] // heads,
        }


class _Seeing(Family):
    """A text model with three axes of position. Text has one, so it is read back as a plain one."""

    transformers_table = "llama"

    def settings(self) -> Settings:
        stacked = getattr(self.skeleton.config.vision_config, "deepstack_visual_indexes", None)
        settings = super().settings() | {_SECTIONS: _sections(self.rope, self.head_size // 2)}
        return settings | ({"n_deepstack_layers": len(stacked)} if stacked else {})

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        file.asked |= {_SECTIONS, "n_deepstack_layers"}
        plain = next(base for base in cls.__bases__ if base is not _Seeing)
        assert issubclass(plain, Family)
        return super().read(file) | {"model_type": plain.model_types[0]}


class Qwen25Vl(_Seeing, Qwen2):
    architecture = "qwen2vl"
    model_types = ("qwen2_5_vl_text",)


class Qwen3Vl(_Seeing, Qwen3):
    architecture = "qwen3vl"
    model_types = ("qwen3_vl_text",)


class Qwen3VlMoe(_Seeing, Qwen3Moe):
    architecture = "qwen3vlmoe"
    model_types = ("qwen3_vl_moe_text",)
    own: Mapping[str, str] = {
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
    }

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        return super().read(file) | {"norm_topk_prob": True}


def _sections(rope: Mapping[str, Any], pairs: int) -> list[int]:
    """How many rotating pairs follow each axis. For text alone they need only cover all pairs."""
    stated = list(rope.get("mrope_section") or ())
    even = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3]
    return [*(stated if len(stated) == 3 and sum(stated) == pairs else even), 0]
