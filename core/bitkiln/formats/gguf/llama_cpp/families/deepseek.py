"""DeepSeek V3, and the families that share its routing: GLM and MiniMax."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bitkiln.formats.gguf.llama_cpp import rope
from bitkiln.formats.gguf.llama_cpp.families.base import (
    Family,
    Settings,
    Target,
    experts,
    indices,
    shared_expert,
)
from bitkiln.formats.gguf.llama_cpp.families.mistral import NumberedExperts
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.formats.reading.packed import Unreadable

_SIGMOID = 2
_GROUPS = {"expert_group_count": "n_group", "expert_group_used_count": "topk_group"}
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_DRAFTS = "nextn_predict_layers"


class _Sigmoid(Family):
    """Experts are chosen by a sigmoid, with a bias that only steers the choice."""

    transformers_table = "llama"
    splits_experts = True

    def settings(self) -> Settings:
        return super().settings() | {"expert_gating_func": _SIGMOID}

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        if file.maybe("expert_gating_func") != _SIGMOID:
            raise Unreadable("This GGUF file chooses its experts otherwise than by a sigmoid")
        return super().read(file)


class Routed(_Sigmoid):
    names: Mapping[str, str] = {
        **Family.names,
        **experts("mlp.experts"),
        **shared_expert("mlp.shared_experts"),
        "mlp.gate": "ffn_gate_inp",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    }
    own: Mapping[str, str] = {
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_count": "n_shared_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_weights_scale": "routed_scaling_factor",
        "expert_weights_norm": "norm_topk_prob",
    }

    @property
    def _dense_blocks(self) -> int:
        return len(self.widths(".mlp.up_proj.weight"))

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        dense = self._dense_blocks
        kinds = ["dense"] * dense + ["sparse"] * (self.layers - dense)
        return super().fixed() | {"mlp_layer_types": (kinds, None)}

    def settings(self) -> Settings:
        groups = {key: getattr(self.config, name) or 1 for key, name in _GROUPS.items()}
        return super().settings() | groups | {"leading_dense_block_count": self._dense_blocks}

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        config = super().read(file) | {name: file.maybe(key, 1) for key, name in _GROUPS.items()}
        return config | {
            "first_k_dense_replace": file.maybe("leading_dense_block_count", 0),
            "num_hidden_layers": file["block_count"] - file.maybe(_DRAFTS, 0),
        }


class DeepseekV3(Routed):
    architecture = "deepseek2"
    model_types = ("deepseek_v3", "glm4_moe_lite")
    names: Mapping[str, str] = {
        **Routed.names,
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q_a", "q_b", "kv_b")},
        **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    }
    own: Mapping[str, str] = {
        **Routed.own,
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.value_length_mla": "v_head_dim",
    }
    ropes = ("yarn",)

    @property
    def head_size(self) -> int:
        """Of a head, the part that rotates."""
        return int(self.config.qk_rope_head_dim)

    @property
    def rope(self) -> dict[str, Any]:
        return {**super().rope, "mscale_all_dim": None}

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        # llama.cpp takes these depths for models that do not compress their queries.
        plain = {"q_lora_rank": (None,)} if self.layers in (26, 27) else {}
        return super().fixed() | plain | {"rope_interleave": (True,), "attention_bias": (False,)}

    def obstacle(self) -> str | None:
        scales = {self.config.rope_parameters.get(n) or 0 for n in ("mscale", "mscale_all_dim")}
        return super().obstacle() or ("its YaRN has two mscales" if len(scales) > 1 else None)

    def settings(self) -> Settings:
        config, settings = self.config, super().settings()
        if scale := config.rope_parameters.get("mscale_all_dim"):
            settings[_LOG_MULTIPLIER] = 0.1 * scale
        # llama.cpp caches the compressed keys and values, as one head.
        return settings | {
            "vocab_size": config.vocab_size,
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + self.head_size,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + self.head_size,
            "attention.q_lora_rank": config.q_lora_rank or 0,
        }

    def arrange(self, target: Target) -> list[Target]:
        if target.kind != "attn_kv_b":
            return super().arrange(target)
        heads, size = self.config.num_attention_heads, self.config.qk_nope_head_dim
        rows, rank = indices(heads, target.shape[0] // heads), target.shape[1]
        keys = replace(
            target.taking("attn_k_b", rows[:, :size].flatten(), 0),
            shape=(heads, rank, size),
            store=lambda values: values.view(heads, size, rank).mT,
            restore=lambda values: values.mT,
            dense="llama.cpp stores its keys transposed",
        )
        values = target.taking("attn_v_b", rows[:, size:].flatten(), 0)
        return [keys, replace(values, shape=(heads, self.config.v_head_dim, rank))]

    @classmethod
    def read_rest(cls, file: FileSettings) -> Config:
        file.asked |= {"attention.key_length", "attention.head_count_kv"}
        rotating = file["rope.dimension_count"]
        positions = rope.read(file, partial=True)
        del positions["partial_rotary_factor"]
        if multiplier := file.maybe(_LOG_MULTIPLIER):
            positions |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
        return {
            "num_key_value_heads": file["attention.head_count"],
            "head_dim": rotating,
            "q_lora_rank": file.maybe("attention.q_lora_rank") or None,
            "qk_rope_head_dim": rotating,
            "qk_nope_head_dim": file["attention.key_length_mla"] - rotating,
            "rope_parameters": positions,
        }


class Glm4(Family):
    architecture = "glm4"
    model_types = ("glm4",)
    transformers_table = "llama"
    names: Mapping[str, str] = {
        **Family.names,
        "mlp.gate_up_proj": "ffn_up",
        "post_self_attn_layernorm": "post_attention_norm",
        "post_mlp_layernorm": "post_ffw_norm",
    }
    partial_rope = True

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        return super().read(file) | {"attention_bias": file.has_tensor("attn_q.bias")}


class Glm4Moe(Routed):
    architecture = "glm4moe"
    model_types = ("glm4_moe",)
    names: Mapping[str, str] = {**Routed.names, "post_attention_layernorm": "post_attention_norm"}
    partial_rope = True

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        found = {"attention_bias": "attn_q.bias", "use_qk_norm": "attn_q_norm.weight"}
        return super().read(file) | {name: file.has_tensor(key) for name, key in found.items()}


class MiniMaxM2(_Sigmoid, NumberedExperts):
    architecture = "minimax-m2"
    model_types = ("minimax_m2",)
    names: Mapping[str, str] = {
        **NumberedExperts.names,
        "mlp.e_score_correction_bias": "exp_probs_b.bias",
    }
    own: Mapping[str, str] = {
        **NumberedExperts.own,
        "expert_feed_forward_length": "intermediate_size",
    }
    partial_rope = needs_head = True
