"""Mixtral and Ministral 3. Plain Mistral is a Llama."""

from collections.abc import Mapping
from typing import Any

from bitkiln.formats.gguf.llama_cpp.families.base import Family, Settings, experts
from bitkiln.formats.gguf.llama_cpp.families.llama import Llama
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings

_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


class NumberedExperts(Family):
    """Checkpoints that call an expert's matrices w1, w2 and w3."""

    names: Mapping[str, str] = {
        **Family.names,
        **experts("mlp.experts"),
        **experts("mlp.experts", "w1 w3 w2"),
        "mlp.gate": "ffn_gate_inp",
    }
    own: Mapping[str, str] = {
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
    }
    transformers_table = "llama"
    splits_experts = True

    def saved_key(self, path: str) -> str:
        for part, number in (("gate", 1), ("down", 2), ("up", 3)):
            path = path.replace(f"{part}_proj", f"w{number}")
        return path.replace(".mlp.", ".block_sparse_moe.")


class Mixtral(NumberedExperts, Llama):
    model_types = ("mixtral",)

    @classmethod
    def claims(cls, file: FileSettings) -> bool:
        return bool(file.get("expert_count"))


class Ministral3(Llama):
    architecture = "mistral3"
    model_types = ("ministral3",)
    ropes = ("yarn",)

    @property
    def rope(self) -> dict[str, Any]:
        """Without what this family's files can state."""
        stated = (*_BETAS, "mscale_all_dim")
        return {name: value for name, value in super().rope.items() if name not in stated}

    def obstacle(self) -> str | None:
        usual = self.rope.get("mscale", 1) == 1
        return super().obstacle() or (None if usual else "its YaRN has an mscale of its own")

    def settings(self) -> Settings:
        given = self.config.rope_parameters
        betas = {f"rope.scaling.yarn_{n}": float(given.get(n) or v) for n, v in _BETAS.items()}
        return {
            **super().settings(),
            **betas,
            _LOG_MULTIPLIER: float((given.get("mscale") and given.get("mscale_all_dim")) or 0),
            "attention.temperature_scale": float(given["llama_4_scaling_beta"]),
            "rope.scaling.original_context_length": given["original_max_position_embeddings"],
        }

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        config = super().read(file)
        positions, trained = config["rope_parameters"], "rope.scaling.original_context_length"
        positions |= {n: file.maybe(f"rope.scaling.yarn_{n}", v) for n, v in _BETAS.items()}
        positions["llama_4_scaling_beta"] = file.maybe("attention.temperature_scale", 0.0)
        positions["original_max_position_embeddings"] = file.maybe(trained, file["context_length"])
        if multiplier := file.maybe(_LOG_MULTIPLIER):
            positions |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        return config
