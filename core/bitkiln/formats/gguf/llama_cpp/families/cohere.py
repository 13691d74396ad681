"""Command R, whose attention and MLP run side by side."""

from collections.abc import Mapping
from typing import Any

from bitkiln.formats.gguf.llama_cpp.families.base import Family, Settings
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.model.attention import even_head_size

# llama.cpp looks for norms of queries and keys by the depth alone.
_DEPTH_WITH_NORMS = 64


class Cohere(Family):
    architecture = "command-r"
    model_types = ("cohere",)
    transformers_table = "llama"
    epsilon = "layer_norm_epsilon", "layer_norm_eps"
    own: Mapping[str, str] = {"logit_scale": "logit_scale"}
    takes_head = False

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return super().fixed() | {
            "tie_word_embeddings": (True,),
            "attention_bias": (False,),
            "head_dim": (even_head_size(self.config), None),
            "use_qk_norm": (self.layers >= _DEPTH_WITH_NORMS,),
        }

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        return super().read(file) | {"use_qk_norm": file.has_tensor("attn_q_norm.weight")}


class Cohere2(Cohere):
    architecture = "cohere2"
    model_types = ("cohere2",)
    slides, period = True, 4

    def settings(self) -> Settings:
        return super().settings() | self.window_settings()

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        window = {"sliding_window": file["attention.sliding_window"]}
        return super().read(file) | file.windows(cls.period) | window
