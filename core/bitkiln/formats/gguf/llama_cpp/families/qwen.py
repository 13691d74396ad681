"""Qwen 2, 3 and 3.5, dense and with experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.gguf.llama_cpp.families.base import (
    Family,
    Settings,
    Target,
    expert_counts,
    fused_experts,
    indices,
)
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.model.attention import even_head_size, full_period

_PARTS = ("gate", "up", "down")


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
        **fused_experts("mlp.experts"),
        **{f"mlp.experts.*.{part}_proj": f"ffn_{part}_exps" for part in _PARTS},
        **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS},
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
    partial_rope = True

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return super().fixed() | {"linear_value_head_dim": (self.config.linear_key_head_dim,)}

    def obstacle(self) -> str | None:
        uneven = (
            None
            if full_period(self.config, 4)
            else "its blocks with full attention are not evenly spaced"
        )
        return super().obstacle() or uneven

    def settings(self) -> Settings:
        config, settings = self.config, super().settings()
        pairs = settings["rope.dimension_count"] // 2
        return settings | {
            # Text has one position on all three axes, so the axes only have to cover every pair.
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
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
            target = replace(target, store=lambda a: -a.exp(), restore=lambda a: (-a).log())
        if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            target = replace(target, rows=self._tiled(target.shape[0], 1))
        elif kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            target = replace(target, rows=self._tiled(target.shape[0], size))
        elif kind == "ssm_out":
            target = replace(target, columns=self._tiled(target.shape[1], size))
        return super().arrange(target)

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
