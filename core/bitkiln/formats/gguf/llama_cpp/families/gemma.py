"""Gemma 2, 3 and 4."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.gguf.llama_cpp import rope
from bitkiln.formats.gguf.llama_cpp.families.base import (
    EMBEDDING,
    Family,
    Settings,
    Target,
    expert_counts,
    fused_experts,
)
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.formats.reading.packed import Unreadable
from bitkiln.model.attention import even_head_size, full_period

_NO_CAP = 2.0**20
"""llama.cpp always caps Gemma 2's logits. A cap this high changes nothing."""
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_PER_LAYER = ("feed_forward_length", "attention.head_count_kv")


class _Gemma(Family):
    names: Mapping[str, str] = {
        **Family.names,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    slides = True

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return {
            "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
            "attention_bias": (False,),
            "use_bidirectional_attention": (False, None, "vision"),
        }

    @property
    def local_rope(self) -> dict[str, Any]:
        return dict(self.config.rope_parameters.get("sliding_attention", {}))

    def obstacle(self) -> str | None:
        if "full_attention" not in self.config.layer_types:
            return "none of its blocks has full attention"
        return super().obstacle() or rope.obstacle(self.local_rope, (), partial=False)

    def settings(self) -> Settings:
        settings = super().settings() | {"attention.sliding_window": self.config.sliding_window}
        if self.local_rope:
            settings["rope.freq_base_swa"] = float(self.local_rope["rope_theta"])
        return settings | {
            "final_logit_softcapping": float(self.config.final_logit_softcapping or 0)
        }


class Gemma3(_Gemma):
    architecture = "gemma3"
    model_types = ("gemma3_text",)
    ropes = ("linear",)
    usual_period = 6
    depth_of_27b = 62
    """Files lack `query_pre_attn_scalar`. llama.cpp assumes the head size, except at this depth."""

    def obstacle(self) -> str | None:
        even = full_period(self.config, self.usual_period)
        return super().obstacle() or (None if even else "its sliding windows are not evenly spaced")

    def settings(self) -> Settings:
        config, settings = self.config, super().settings()
        if (period := full_period(self.config, self.usual_period)) != self.usual_period:
            settings["attention.sliding_window_pattern"] = period
        assumed = even_head_size(config) if self.layers == self.depth_of_27b else self.head_size
        if (ratio := assumed / config.query_pre_attn_scalar) != 1:
            # This factor multiplies both queries and keys.
            settings["rope.scaling.attn_factor"] = ratio**0.25
        return settings

    def arrange(self, target: Target) -> list[Target]:
        return [target.plus_one() if target.kind.endswith("_norm") else target]

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        config = super().read(file)
        share = file["embedding_length"] // file["attention.head_count"]
        scalar = share if file["block_count"] == cls.depth_of_27b else file.head_size()
        factor = file.maybe("rope.scaling.attn_factor", 1)
        config["query_pre_attn_scalar"] = round(scalar / factor**4)
        for name in _CAPS:
            config[name] = cap if (cap := file.maybe(name)) and cap < _NO_CAP else None
        if cls is Gemma2:
            return config | file.windows(cls.usual_period)
        period = cls.usual_period if "attention.sliding_window" in file else 1
        return config | file.windows(period) | _read_ropes(file, config["rope_parameters"])


class Gemma2(Gemma3):
    architecture = "gemma2"
    model_types = ("gemma2",)
    depth_of_27b = 46
    usual_period = 2
    takes_head = False

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return super().fixed() | {"tie_word_embeddings": (True,)}

    def settings(self) -> Settings:
        return super().settings() | {c: float(getattr(self.config, c) or _NO_CAP) for c in _CAPS}


class EmbeddingGemma(Gemma3):
    architecture = "gemma-embedding"
    transformers_table = "llama"
    generates = False

    @classmethod
    def suits(cls, config: Any) -> bool:
        return bool(config.use_bidirectional_attention)

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return super().fixed() | {"use_bidirectional_attention": (True,)}

    def settings(self) -> Settings:
        # transformers keeps the distance to either side, and llama.cpp the whole window.
        window = {"attention.sliding_window": 2 * self.config.sliding_window}
        return super().settings() | window | {"attention.causal": False}

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        window = {"sliding_window": file["attention.sliding_window"]}
        return super().read(file) | window | {"use_bidirectional_attention": True}


class Gemma4(_Gemma):
    architecture = "gemma4"
    model_types = ("gemma4_text", "gemma4_unified_text")
    transformers_table = "llama"
    names: Mapping[str, str] = {
        **_Gemma.names,
        **fused_experts("experts"),
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }
    ropes = ("proportional",)
    spare = ("attn_k", "attn_v", "attn_k_norm")

    @property
    def _per_layer_width(self) -> int:
        return int(getattr(self.config, "hidden_size_per_layer_input", 0) or 0)

    def _head_sizes(self, kind: str) -> set[int]:
        kinds = enumerate(self.config.layer_types)
        return {self.config.per_layer_config[n].head_dim for n, found in kinds if found == kind}

    @property
    def head_size(self) -> int:
        return max(self._head_sizes("full_attention"))

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        config, fixed = self.config, super().fixed()
        if self._per_layer_width:
            fixed["vocab_size_per_layer_input"] = (config.vocab_size,)
        return fixed

    def obstacle(self) -> str | None:
        kinds, shared = self.config.layer_types, self.config.num_kv_shared_layers
        if any(len(self._head_sizes(kind)) != 1 for kind in ("sliding_attention", *kinds)):
            return "it does not have one head size for sliding blocks and one for the others"
        if shared and kinds[:-shared][-2:] != ["sliding_attention", "full_attention"]:
            return "its last blocks share the keys of other blocks than llama.cpp assumes"
        return super().obstacle()

    def feed_forward(self) -> list[int]:
        return self.widths(".mlp.up_proj.weight")

    def kv_heads(self) -> list[int]:
        return [self.config.per_layer_config[n].num_key_value_heads for n in range(self.layers)]

    def settings(self) -> Settings:
        config, (local,) = self.config, self._head_sizes("sliding_attention")
        settings: Settings = super().settings() | {
            "attention.sliding_window_pattern": ["sliding" in kind for kind in config.layer_types],
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "attention.key_length_swa": local,
            "attention.value_length_swa": local,
            "rope.dimension_count": self.head_size,
            "rope.dimension_count_swa": local,
            "embedding_length_per_layer_input": self._per_layer_width,
        }
        for key in _PER_LAYER:
            if len(set(settings[key])) == 1:
                settings[key] = settings[key][0]
        if getattr(config, "enable_moe_block", False):
            settings |= expert_counts(
                config.num_experts, config.top_k_experts, config.moe_intermediate_size
            )
        return settings

    def tables(self) -> dict[str, Tensor]:
        """llama.cpp rotates whole heads, so pairs that must not rotate get a huge divisor."""
        divisors = torch.full([self.head_size // 2], 1e30, dtype=torch.float32, device="cpu")
        divisors[: int(self.rope.get("partial_rotary_factor", 1) * self.head_size // 2)] = 1
        return {rope.DIVISORS: divisors * self.rope.get("factor", 1)}

    def arrange(self, target: Target) -> list[Target]:
        return [target]

    @classmethod
    def read_rest(cls, file: FileSettings) -> Config:
        config, layers = file.windows(6), file["block_count"]
        widths, heads = (
            value if isinstance(value := file[key], list) else [value] * layers
            for key in _PER_LAYER
        )
        full = [n for n, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
        divisors, local = file.gguf.decode(rope.DIVISORS).float(), file["attention.key_length_swa"]
        if file.rotary_share() != 1 or file.maybe("rope.dimension_count_swa", local) != local:
            raise Unreadable("This GGUF file rotates only a part of each head")
        turning = divisors[divisors < 1e20]
        positions = {"rope_type": "proportional", "rope_theta": file["rope.freq_base"]}
        positions["partial_rotary_factor"] = len(turning) / len(divisors)
        if (factor := turning.unique().item()) != 1:
            positions["factor"] = factor
        file.maybe("attention.value_length_swa")
        config |= _read_ropes(file, positions)
        return config | {
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "head_dim": local,
            "num_key_value_heads": heads[0],
            "per_layer_config": {
                str(n): {"head_dim": file.head_size(), "num_key_value_heads": heads[n]}
                for n in full
            },
            "attention_k_eq_v": not file.has_tensor(f"blk.{full[0]}.attn_v.weight"),
            "sliding_window": file["attention.sliding_window"],
            "num_kv_shared_layers": file.maybe("attention.shared_kv_layers", 0),
            "hidden_size_per_layer_input": file["embedding_length_per_layer_input"],
            "vocab_size_per_layer_input": file.gguf.tensors[EMBEDDING].shape[0],
            "final_logit_softcapping": file.maybe("final_logit_softcapping") or None,
            "enable_moe_block": bool(file.maybe("expert_count")),
            "num_experts": file.maybe("expert_count"),
            "top_k_experts": file.maybe("expert_used_count"),
            "moe_intermediate_size": file.maybe("expert_feed_forward_length"),
        }


def _read_ropes(file: FileSettings, full: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": file.maybe("rope.freq_base_swa", 1e4)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}
