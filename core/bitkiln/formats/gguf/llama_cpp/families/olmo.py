"""OLMo 2 and 3, which normalize after attention and after the MLP."""

from collections.abc import Mapping
from typing import Any

from bitkiln.formats.gguf.llama_cpp import rope
from bitkiln.formats.gguf.llama_cpp.families.base import Family, Settings
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.model.attention import even_head_size


class Olmo2(Family):
    architecture = "olmo2"
    model_types = ("olmo2",)
    transformers_table = "llama"
    names: Mapping[str, str] = {
        **Family.names,
        "post_attention_layernorm": "post_attention_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    needs_head = True

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        sizes = {"head_dim": (even_head_size(self.config), None)}
        return super().fixed() | sizes | {"attention_bias": (False,)}


class Olmo3(Olmo2):
    model_types = ("olmo3",)
    slides, period = True, 4

    @classmethod
    def claims(cls, file: FileSettings) -> bool:
        return bool(file.get("attention.sliding_window"))

    def obstacle(self) -> str | None:
        local = self.config.rope_parameters.get("sliding_attention", {})
        if local.get("rope_theta", self.rope["rope_theta"]) != self.rope["rope_theta"]:
            return "its sliding blocks have a rope_theta of their own"
        return super().obstacle() or rope.obstacle(local, (), partial=False)

    def settings(self) -> Settings:
        return super().settings() | self.window_settings()

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        config = super().read(file) | file.windows(cls.period)
        full = config["rope_parameters"]
        local = {"rope_type": "default", "rope_theta": full["rope_theta"]}
        return config | {
            "sliding_window": file["attention.sliding_window"],
            "rope_parameters": {"full_attention": full, "sliding_attention": local},
        }
