"""Llama and its near relatives."""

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
    squeezed,
)


class Llama(Family):
    architecture = "llama"
    ropes: tuple[str, ...] = ("linear", "yarn", "llama3")

    def settings(self) -> Settings:
        return super().settings() | {"vocab_size": self.config.vocab_size}

    def arrange(self, target: Target) -> list[Target]:
        if target.kind not in ("attn_q", "attn_k"):
            return super().arrange(target)
        # llama.cpp rotates neighbouring rows together, and transformers a head's two halves.
        halves = indices(target.shape[0] // self.head_size, 2, self.head_size // 2)
        return [replace(target, rows=halves.mT.flatten())]


class SmolLm3(Llama):
    architecture = "smollm3"
    ropes = Family.ropes

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        rotates = [int(number % 4 != 0) for number in range(1, self.layers + 1)]
        biases = {"attention_bias": (False,), "mlp_bias": (False,)}
        return super().fixed() | biases | {"no_rope_layers": (rotates,)}


class Granite(Llama):
    architecture = "granite"
    scales = (
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    )

    def settings(self) -> Settings:
        scales = {key: float(getattr(self.config, name)) for key, name in self.scales}
        return super().settings() | scales


class GraniteMoe(Granite):
    architecture = "granitemoe"
    names: Mapping[str, str] = {
        **Family.names,
        **fused_experts("block_sparse_moe.experts"),
        "block_sparse_moe.router": "ffn_gate_inp",
    }

    def settings(self) -> Settings:
        config = self.config
        return super().settings() | expert_counts(
            config.num_local_experts, config.num_experts_per_tok
        )

    def saved_key(self, path: str) -> str:
        path = path.replace("experts.gate_up_proj", "input_linear.weight")
        path = path.replace("experts.down_proj", "output_linear.weight")
        return path.replace("router.weight", "router.layer.weight")


class Phi3(Family):
    architecture = "phi3"
    names: Mapping[str, str] = {
        **Family.names,
        "self_attn.qkv_proj": "attn_qkv",
        "mlp.gate_up_proj": "ffn_up",
    }
    ropes = ("linear", "yarn", "longrope")
    partial_rope = True

    def settings(self) -> Settings:
        return super().settings() | {"attention.sliding_window": self.config.sliding_window or 0}


class StableLm(Family):
    architecture = "stablelm"
    names: Mapping[str, str] = {
        **Family.names,
        **{f"self_attn.{part}_layernorm.norms.*": f"attn_{part}_norm" for part in "qk"},
    }
    partial_rope = needs_head = True

    def epsilon(self) -> Settings:
        return {"attention.layer_norm_epsilon": float(self.config.layer_norm_eps)}

    def settings(self) -> Settings:
        return super().settings() | {"use_parallel_residual": self.config.use_parallel_residual}


class Lfm2(Family):
    architecture = "lfm2"
    names: Mapping[str, str] = {
        **Family.names,
        "embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.out_proj": "attn_output",
        **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"},
        **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w2": "ffn_down",
        "feed_forward.w3": "ffn_up",
    }
    ropes = ()

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        whole = self.config.hidden_size // self.config.num_attention_heads
        return {"conv_bias": (False,), "head_dim": (whole, None)}

    def feed_forward(self) -> int:
        """The config's width is one that the model goes on to adjust."""
        return self.widths(".w1.weight")[0]

    def kv_heads(self) -> list[int]:
        heads = self.config.num_key_value_heads
        return [heads * (kind == "full_attention") for kind in self.config.layer_types]

    def epsilon(self) -> Settings:
        return {"attention.layer_norm_rms_epsilon": float(self.config.norm_eps)}

    def settings(self) -> Settings:
        settings = super().settings() | {"shortconv.l_cache": self.config.conv_L_cache}
        del settings["attention.key_length"], settings["rope.dimension_count"]
        return settings

    def arrange(self, target: Target) -> list[Target]:
        return [squeezed(target) if target.kind == "shortconv.conv" else target]
