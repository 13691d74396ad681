"""Llama and its near relatives."""

from collections.abc import Mapping
from typing import Any

from bitkiln.formats.gguf.llama_cpp.families.base import (
    Family,
    Settings,
    Target,
    expert_counts,
    fused_experts,
)
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.model.attention import even_head_size


class Llama(Family):
    architecture = "llama"
    model_types: tuple[str, ...] = ("llama", "mistral", "ministral")
    transformers_table = "llama"
    ropes: tuple[str, ...] = ("linear", "yarn", "llama3")

    def settings(self) -> Settings:
        return super().settings() | {"vocab_size": self.config.vocab_size}

    def arrange(self, target: Target) -> list[Target]:
        if target.kind not in ("attn_q", "attn_k"):
            return super().arrange(target)
        return [target.paired(self.head_size)]

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        file.asked |= {"expert_count", "expert_used_count"}
        biases = {"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"}
        return super().read(file) | {name: file.has_tensor(key) for name, key in biases.items()}


class SmolLm3(Llama):
    architecture = "smollm3"
    model_types = ("smollm3",)
    ropes = Family.ropes

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        rotates = [int(number % 4 != 0) for number in range(1, self.layers + 1)]
        biases = {"attention_bias": (False,), "mlp_bias": (False,)}
        return super().fixed() | biases | {"no_rope_layers": (rotates,)}

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        return super().read(file) | {"no_rope_layer_interval": 4}


class Granite(Llama):
    architecture = "granite"
    model_types = ("granite",)
    scales = (
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    )

    def settings(self) -> Settings:
        scales = {key: float(getattr(self.config, name)) for key, name in self.scales}
        return super().settings() | scales

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        plain = {"attention.scale": file.head_size() ** -0.5}
        scales = {name: file.maybe(key) or plain.get(key, 1.0) for key, name in cls.scales}
        return super().read(file) | scales


class GraniteMoe(Granite):
    architecture = "granitemoe"
    model_types = ("granitemoe",)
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

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        return super().read(file) | file.local_experts()


class Phi3(Family):
    architecture = "phi3"
    model_types = ("phi3",)
    names: Mapping[str, str] = {
        **Family.names,
        "self_attn.qkv_proj": "attn_qkv",
        "mlp.gate_up_proj": "ffn_up",
    }
    ropes = ("linear", "yarn", "longrope")
    partial_rope = True

    def settings(self) -> Settings:
        return super().settings() | {"attention.sliding_window": self.config.sliding_window or 0}

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        config = super().read(file)
        trained = file.maybe("rope.scaling.original_context_length", file["context_length"])
        if factor := file.maybe("rope.scaling.attn_factor"):
            config["rope_parameters"]["attention_factor"] = factor
        window = file.maybe("attention.sliding_window") or None
        return config | {"original_max_position_embeddings": trained, "sliding_window": window}


class StableLm(Family):
    architecture = "stablelm"
    model_types = ("stablelm",)
    epsilon = "layer_norm_epsilon", "layer_norm_eps"
    names: Mapping[str, str] = {
        **Family.names,
        **{f"self_attn.{part}_layernorm.norms.*": f"attn_{part}_norm" for part in "qk"},
    }
    partial_rope = needs_head = True

    def settings(self) -> Settings:
        return super().settings() | {"use_parallel_residual": self.config.use_parallel_residual}

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        # The converter sets this unless told otherwise, and llama.cpp goes by the tensors.
        file.maybe("use_parallel_residual")
        return super().read(file) | {
            "use_qkv_bias": file.has_tensor("attn_q.bias"),
            "qk_layernorm": file.has_tensor("attn_q_norm.weight"),
            "use_parallel_residual": not file.has_tensor("ffn_norm.weight"),
        }


class Lfm2(Family):
    architecture = "lfm2"
    model_types = ("lfm2",)
    epsilon = "layer_norm_rms_epsilon", "norm_eps"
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
        return {"conv_bias": (False,), "head_dim": (even_head_size(self.config), None)}

    def feed_forward(self) -> int:
        """The model adjusts the config's width, so the tensors give it."""
        return self.widths(".w1.weight")[0]

    def kv_heads(self) -> list[int]:
        heads = self.config.num_key_value_heads
        return [heads * (kind == "full_attention") for kind in self.config.layer_types]

    def settings(self) -> Settings:
        settings = super().settings() | {"shortconv.l_cache": self.config.conv_L_cache}
        del settings["attention.key_length"], settings["rope.dimension_count"]
        return settings

    def arrange(self, target: Target) -> list[Target]:
        return [target.squeezed() if target.kind == "shortconv.conv" else target]

    @classmethod
    def read_rest(cls, file: FileSettings) -> Config:
        """transformers reads all of it. The tensors' names repeat these two settings."""
        file.asked |= {"attention.recurrent_layers", "nextn_predict_layers"}
        return {}
