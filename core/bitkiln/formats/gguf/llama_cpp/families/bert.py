"""Encoders, as embedding models and rerankers. All but ModernBERT are read back as a BERT."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.gguf.llama_cpp.families.base import PATTERN, Family, Settings, Target
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings

TOKEN_TYPES = "token_types.weight"
_GELU = ("gelu", "gelu_new", "gelu_pytorch_tanh")


class _Encoder(Family):
    generates = False
    epsilon = "layer_norm_epsilon", "layer_norm_eps"
    scoring: Mapping[str, str] = {}
    """The names of a reranker's head, by their whole paths."""

    @property
    def _ranks(self) -> bool:
        return self.skeleton.architecture.endswith("ForSequenceClassification")

    def is_text(self, path: str) -> bool:
        if self._ranks and path.rpartition(".")[0] in self.scoring:
            return True
        return super().is_text(path) and "pooler" not in path.split(".")

    def targets(self, path: str, shape: tuple[int, ...]) -> list[Target]:
        module, _, ending = path.rpartition(".")
        if name := self.scoring.get(module):
            return [Target(f"{name}.{ending}", shape)]
        return super().targets(path, shape)

    def kv_heads(self) -> int:
        return int(self.config.num_attention_heads)

    def settings(self) -> Settings:
        return super().settings() | {"attention.causal": False}

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        file.asked |= {"attention.head_count_kv", "attention.key_length"}
        return {
            "model_type": cls.model_types[0],
            "num_hidden_layers": file["block_count"],
            "max_position_embeddings": file["context_length"],
            "hidden_size": file["embedding_length"],
            "intermediate_size": file["feed_forward_length"],
            "num_attention_heads": file["attention.head_count"],
            cls.epsilon[1]: file[f"attention.{cls.epsilon[0]}"],
        }


class Bert(_Encoder):
    architecture = "bert"
    model_types: tuple[str, ...] = ("bert",)
    names: Mapping[str, str] = {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        **{f"attention.self.{part}": f"attn_{part[0]}" for part in ("query", "key", "value")},
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
    }
    scoring: Mapping[str, str] = {"bert.pooler.dense": "cls", "classifier": "cls.output"}

    @property
    def token_types(self) -> int:
        return int(getattr(self.config, "type_vocab_size", 1))

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        positions = {"position_embedding_type": ("absolute", None)}
        return positions | {"hidden_act": _GELU, "activation": _GELU, "is_decoder": (False,)}

    def arrange(self, target: Target) -> list[Target]:
        # llama.cpp gives a query and its document one segment. The mean of the two is nearest both.
        if target.name == TOKEN_TYPES and self._ranks:
            return [replace(target, store=lambda rows: rows.float().mean(0).expand_as(rows))]
        return [target]

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        shape = file.gguf.tensors[TOKEN_TYPES].shape
        return super().read(file) | {"type_vocab_size": shape[0] if shape[1:] else 1}


class Roberta(Bert):
    """Its positions start after the padding token's number."""

    model_types = ("roberta", "xlm-roberta", "camembert")
    scoring: Mapping[str, str] = {"classifier.dense": "cls", "classifier.out_proj": "cls.output"}

    @classmethod
    def claims(cls, file: FileSettings) -> bool:
        return False

    @property
    def _positions(self) -> int:
        return int(self.config.max_position_embeddings - self.config.pad_token_id - 1)

    def settings(self) -> Settings:
        return super().settings() | {"context_length": self._positions}

    def arrange(self, target: Target) -> list[Target]:
        if target.kind != "position_embd":
            return super().arrange(target)
        count = self._positions
        return [replace(target, shape=(count, target.shape[1]), store=lambda rows: rows[-count:])]


class DistilBert(Bert):
    model_types = ("distilbert",)
    names: Mapping[str, str] = {
        **Bert.names,
        **{f"attention.{part}_lin": f"attn_{part}" for part in "qkv"},
        "attention.out_lin": "attn_output",
        "sa_layer_norm": "attn_output_norm",
        "ffn.lin1": "ffn_up",
        "ffn.lin2": "ffn_down",
        "output_layer_norm": "layer_output_norm",
    }

    @classmethod
    def claims(cls, file: FileSettings) -> bool:
        return False

    def obstacle(self) -> str | None:
        return "its head has a ReLU, and llama.cpp's a tanh" if self._ranks else super().obstacle()

    def feed_forward(self) -> int:
        return int(self.config.hidden_dim)

    def norm_settings(self) -> Settings:
        return {"attention.layer_norm_epsilon": 1e-12}

    def tables(self) -> dict[str, Tensor]:
        return {TOKEN_TYPES: torch.zeros(1, self.config.dim, dtype=torch.float32, device="cpu")}


class ModernBert(_Encoder):
    architecture = "modern-bert"
    model_types = ("modernbert",)
    epsilon = "layer_norm_epsilon", "norm_eps"
    names: Mapping[str, str] = {
        "embeddings.tok_embeddings": "token_embd",
        "embeddings.norm": "token_embd_norm",
        "final_norm": "output_norm",
        **{"attn_norm": "attn_norm", "attn.Wqkv": "attn_qkv", "attn.Wo": "attn_output"},
        **{"mlp_norm": "ffn_norm", "mlp.Wi": "ffn_up", "mlp.Wo": "ffn_down"},
    }
    scoring: Mapping[str, str] = {
        "head.dense": "cls",
        "head.norm": "cls.norm",
        "classifier": "cls.output",
    }
    ropes = ()
    slides = True

    @property
    def _period(self) -> int:
        """Here the first block of each run has full attention."""
        return int([*self.config.layer_types, "full_attention"].index("full_attention", 1))

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        biases = ("norm_bias", "attention_bias", "mlp_bias", "classifier_bias")
        head = {"classifier_pooling": ("mean",), "classifier_activation": _GELU}
        return {
            **dict.fromkeys(biases, (False,)),
            **(head if self._ranks else {}),
            "hidden_activation": _GELU,
            "layer_types": (_layer_types(self.layers, self._period),),
        }

    def settings(self) -> Settings:
        local = self.config.rope_parameters["sliding_attention"]
        return super().settings() | {
            "attention.sliding_window": self.config.local_attention,
            "rope.freq_base_swa": float(local["rope_theta"]),
            PATTERN: self._period,
        }

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        file.asked |= {"rope.dimension_count", "rope.scaling.type"}
        thetas = {"full": file["rope.freq_base"], "sliding": file.maybe("rope.freq_base_swa", 1e4)}
        return super().read(file) | {
            "local_attention": file["attention.sliding_window"],
            "layer_types": _layer_types(file["block_count"], file.maybe(PATTERN, 3)),
            "rope_parameters": {
                f"{kind}_attention": {"rope_type": "default", "rope_theta": theta}
                for kind, theta in thetas.items()
            },
            **dict.fromkeys(("cls_token_id", "sep_token_id")),
            "classifier_pooling": "mean",
        }


def _layer_types(count: int, period: int) -> list[str]:
    return ["sliding_attention" if n % period else "full_attention" for n in range(count)]
