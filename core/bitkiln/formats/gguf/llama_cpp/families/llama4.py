"""Llama 4, of whose attention llama.cpp knows most by heart."""

from collections.abc import Mapping
from typing import Any

from bitkiln.formats.gguf.llama_cpp.families.base import (
    Family,
    Settings,
    experts,
    shared_expert,
)
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings

# Maverick's count. It alone has no norm on queries and keys.
_EXPERTS_WITHOUT_NORM = 128


class Llama4(Family):
    architecture = "llama4"
    model_types = ("llama4_text",)
    transformers_table = "llama"
    names: Mapping[str, str] = {
        **Family.names,
        **experts("feed_forward.experts"),
        **shared_expert("feed_forward.shared_expert"),
        **{f"feed_forward.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
        "feed_forward.router": "ffn_gate_inp",
    }
    own: Mapping[str, str] = {
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "intermediate_size",
        "feed_forward_length": "intermediate_size_mlp",
        "interleave_moe_layer_step": "interleave_moe_layer_step",
    }
    ropes = ("llama3",)
    slides = True

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        step = self.config.interleave_moe_layer_step
        return super().fixed() | {
            "attention_bias": (False,),
            "attention_chunk_size": (8192,),
            "floor_scale": (8192,),
            "attn_scale": (0.1,),
            "attn_temperature_tuning": (True, 4),
            "use_qk_norm": (self.config.num_local_experts != _EXPERTS_WITHOUT_NORM,),
            "no_rope_layers": ([int(n % 4 != 0) for n in range(1, self.layers + 1)],),
            "moe_layers": (list(range(step - 1, self.layers, step)),),
        }

    def settings(self) -> Settings:
        # Ollama reads the size of a head under a name of its own.
        own = {"vocab_size": self.config.vocab_size, "attention.head_dim": self.head_size}
        return super().settings() | own

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        file.asked.add("attention.head_dim")
        return super().read(file) | {"use_qk_norm": file["expert_count"] != _EXPERTS_WITHOUT_NORM}
