"""GPT-2, Bloom and gpt-oss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bitkiln.formats.gguf.llama_cpp.families.base import (
    Family,
    Settings,
    Target,
    expert_counts,
    fused_experts,
    indices,
)
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.model.attention import full_period


class Gpt2(Family):
    architecture = "gpt2"
    model_types = ("gpt2",)
    epsilon = "layer_norm_epsilon", "layer_norm_epsilon"
    names: Mapping[str, str] = {
        "wte": "token_embd",
        "wpe": "position_embd",
        "ln_f": "output_norm",
        "ln_1": "attn_norm",
        "ln_2": "ffn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        }

    def settings(self) -> Settings:
        config = self.config
        return (
            self.sizes(config.n_positions, config.n_inner or 4 * config.n_embd)
            | self.norm_settings()
        )

    @classmethod
    def read_rest(cls, file: FileSettings) -> Config:
        return {"n_positions": file["context_length"], "n_inner": file["feed_forward_length"]}


class Bloom(Gpt2):
    architecture = "bloom"
    model_types = ("bloom",)
    names: Mapping[str, str] = {
        "word_embeddings": "token_embd",
        "word_embeddings_layernorm": "token_embd_norm",
        "ln_f": "output_norm",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attention.query_key_value": "attn_qkv",
        "self_attention.dense": "attn_output",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    }

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return {"apply_residual_connection_post_layernorm": (False,)}

    def settings(self) -> Settings:
        # Bloom has no limit on positions. It was trained on 2048.
        context = getattr(self.config, "seq_length", None) or 2048
        return self.sizes(context, 4 * self.config.hidden_size) | self.norm_settings()

    def arrange(self, target: Target) -> list[Target]:
        if target.kind != "attn_qkv":
            return [target]
        by_head = indices(self.config.n_head, 3, self.head_size)
        return [replace(target, rows=by_head.transpose(0, 1).flatten())]

    @classmethod
    def read_rest(cls, file: FileSettings) -> Config:
        file.maybe("attention.head_count_kv")
        return {}


class GptOss(Family):
    architecture = "gpt-oss"
    model_types = ("gpt_oss",)
    transformers_table = "llama"
    names: Mapping[str, str] = {
        **Family.names,
        **fused_experts("mlp.experts"),
        "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        "mlp.router": "ffn_gate_inp",
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
    }
    slides = needs_head = True

    @property
    def rope(self) -> dict[str, Any]:
        """llama.cpp rounds the ends of YaRN's ramp to whole pairs, for this family too."""
        return {**super().rope, "truncate": True}

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return {"attention_bias": (True,), "swiglu_limit": (7.0,), "swiglu_alpha": (1.702,)}

    def obstacle(self) -> str | None:
        even = full_period(self.config, 2) and "full_attention" in self.config.layer_types
        return super().obstacle() or (None if even else "its sliding windows are not evenly spaced")

    def settings(self) -> Settings:
        config = self.config
        settings = super().settings() | expert_counts(
            config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
        )
        if (period := full_period(self.config, 2)) != 2:
            settings["attention.sliding_window_pattern"] = period
        return settings | {"attention.sliding_window": config.sliding_window}

    def arrange(self, target: Target) -> list[Target]:
        if target.kind != "ffn_gate_up_exps":
            return [target]
        gate, up = indices(target.shape[1] // 2, 2).T
        return [target.taking("ffn_gate_exps", gate), target.taking("ffn_up_exps", up)]

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        config = super().read(file) | file.local_experts() | file.windows(2)
        if config["rope_parameters"]["rope_type"] == "yarn":
            config["rope_parameters"]["truncate"] = False
        return config | {
            "intermediate_size": file["expert_feed_forward_length"],
            "sliding_window": file["attention.sliding_window"],
        }
