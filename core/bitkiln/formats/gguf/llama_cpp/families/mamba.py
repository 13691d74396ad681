"""Hybrids of attention and Mamba-2: Granite 4 and Nemotron-H."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bitkiln.formats.gguf.llama_cpp.families.base import (
    Family,
    Settings,
    Target,
    expert_counts,
    indices,
    shared_expert,
)
from bitkiln.formats.gguf.llama_cpp.families.deepseek import Routed
from bitkiln.formats.gguf.llama_cpp.families.llama import GraniteMoe
from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings

_ATTENDS, _RECURS = "full_attention", "linear_attention"
_KV_HEADS, _INNER = "attention.head_count_kv", "ssm.inner_size"


def _names(module: str) -> dict[str, str]:
    names = {"in_proj": "ssm_in", "out_proj": "ssm_out", "conv1d": "ssm_conv1d", "norm": "ssm_norm"}
    names |= {"dt_bias": "ssm_dt.bias", "A_log": "ssm_a", "D": "ssm_d"}
    return {f"{module}.{path}": name for path, name in names.items()}


def _own(*names: str) -> dict[str, str]:
    keys = ("conv_kernel", "state_size", "group_count", "time_step_rank")
    return {f"ssm.{key}": name for key, name in zip(keys, names, strict=True)}


def _arranged(target: Target, groups: int) -> Target:
    if target.kind == "ssm_conv1d" and len(target.shape) == 3:
        return target.squeezed()
    if target.kind == "ssm_norm":
        return replace(target, shape=(groups, target.shape[0] // groups))
    if target.kind in ("ssm_a", "ssm_d"):
        target = replace(target, shape=(*target.shape, 1))
    return target.negated_exp() if target.kind == "ssm_a" else target


class GraniteHybrid(GraniteMoe):
    architecture = "granitehybrid"
    model_types = ("granitemoehybrid",)
    names: Mapping[str, str] = {
        **GraniteMoe.names,
        **_names("mamba"),
        "shared_mlp.input_linear": "ffn_gate_up",
        "shared_mlp.output_linear": "ffn_down",
    }
    own = _own("mamba_d_conv", "mamba_d_state", "mamba_n_groups", "mamba_n_heads")

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        # transformers normalizes all groups together, and llama.cpp each alone.
        return super().fixed() | {"mamba_proj_bias": (False,), "mamba_n_groups": (1,)}

    def feed_forward(self) -> int:
        config = self.config
        return int(config.intermediate_size if self._routes else config.shared_intermediate_size)

    @property
    def _routes(self) -> bool:
        return bool(self.config.num_local_experts)

    def kv_heads(self) -> list[int]:
        heads = self.config.num_key_value_heads
        return [heads * (kind == _ATTENDS) for kind in self.config.layer_types]

    def settings(self) -> Settings:
        config = self.config
        return {
            **super().settings(),
            **expert_counts(config.num_local_experts, config.num_experts_per_tok * self._routes),
            _INNER: int(config.mamba_expand * config.hidden_size),
            "expert_shared_feed_forward_length": config.shared_intermediate_size * self._routes,
            # llama.cpp's switch for rotating at all.
            "rope.scaling.finetuned": config.position_embedding_type == "rope",
        }

    def arrange(self, target: Target) -> list[Target]:
        ending = "_shexp" * self._routes
        if target.kind == "ffn_down":
            return [replace(target, name=target.name.replace("ffn_down", f"ffn_down{ending}"))]
        if target.kind == "ffn_gate_up":
            halves = zip(("gate", "up"), indices(2, target.shape[0] // 2), strict=True)
            return [target.taking(f"ffn_{part}{ending}", rows, 0) for part, rows in halves]
        return super().arrange(_arranged(target, self.config.mamba_n_groups))

    @classmethod
    def read(cls, file: FileSettings) -> Config:
        config, heads = super(GraniteMoe, cls).read(file), file[_KV_HEADS]
        shared = file.maybe("expert_shared_feed_forward_length")
        return config | {
            "num_key_value_heads": max(heads) or config["num_attention_heads"],
            "layer_types": [_ATTENDS if count else _RECURS for count in heads],
            "num_local_experts": file.maybe("expert_count", 0),
            "num_experts_per_tok": file.maybe("expert_used_count", 0),
            "shared_intermediate_size": shared or config["intermediate_size"],
            "mamba_expand": file[_INNER] // config["hidden_size"],
            "mamba_d_head": file[_INNER] // config["mamba_n_heads"],
            "mamba_conv_bias": file.has_tensor("ssm_conv1d.bias"),
            "position_embedding_type": "rope"
            if file.maybe("rope.scaling.finetuned", True)
            else None,
        }


class NemotronH(Family):
    """Each block is one layer alone: Mamba, attention, or an MLP."""

    architecture = "nemotron_h"
    model_types = ("nemotron_h",)
    transformers_table = "llama"
    epsilon = "layer_norm_rms_epsilon", "layer_norm_epsilon"
    names: Mapping[str, str] = {
        **_names("mixer"),
        **{"embeddings": "token_embd", "norm_f": "output_norm", "norm": "attn_norm"},
        **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"mixer.{part}_proj": f"ffn_{part}" for part in ("up", "down")},
        "mixer.o_proj": "attn_output",
    }
    own: Mapping[str, str] = _own("conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads")
    feeds = "mlp"

    @classmethod
    def suits(cls, config: Any) -> bool:
        return {*config.layers_block_type} <= {_ATTENDS, _RECURS, cls.feeds}

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        biases = dict.fromkeys(("attention_bias", "mlp_bias", "use_bias"), (False,))
        return biases | {"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu",)}

    def _in_blocks(self, kind: str, value: int) -> list[int]:
        return [value * (own == kind) for own in self.config.layers_block_type]

    def feed_forward(self) -> list[int]:
        name = "moe_intermediate_size" if self.feeds == "moe" else "intermediate_size"
        return self._in_blocks(self.feeds, getattr(self.config, name))

    def kv_heads(self) -> list[int]:
        return self._in_blocks(_ATTENDS, self.config.num_key_value_heads)

    def settings(self) -> Settings:
        inner = self.config.mamba_num_heads * self.config.mamba_head_dim
        return super().settings() | {_INNER: inner}

    def arrange(self, target: Target) -> list[Target]:
        return [_arranged(target, self.config.n_groups)]

    @classmethod
    def read_rest(cls, file: FileSettings) -> Config:
        file.asked |= {key for key in file if key.startswith(("rope.", "attention.layer_norm"))}
        heads, widths = file[_KV_HEADS], file["feed_forward_length"]
        pairs = zip(heads, widths, strict=True)
        return {
            "layers_block_type": [_ATTENDS if h else cls.feeds if w else _RECURS for h, w in pairs],
            "head_dim": file.head_size(),
            "num_key_value_heads": max(heads),
            "intermediate_size": max(widths),
            "mamba_head_dim": file[_INNER] // file["ssm.time_step_rank"],
            "use_conv_bias": file.has_tensor("ssm_conv1d.bias"),
        }


class NemotronHMoe(NemotronH):
    architecture = "nemotron_h_moe"
    names: Mapping[str, str] = {
        **NemotronH.names,
        **shared_expert("mixer.shared_experts"),
        **{f"mixer.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("up", "down")},
        **{f"mixer.experts.*.{part}_proj": f"ffn_{part}_exps" for part in ("up", "down")},
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
    }
    own: Mapping[str, str] = {
        **NemotronH.own,
        **Routed.own,
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    }
    feeds = "moe"
    splits_experts = True

    def fixed(self) -> dict[str, tuple[Any, ...]]:
        return super().fixed() | {"n_group": (1,)}

    def settings(self) -> Settings:
        return super().settings() | {"moe_latent_size": self.config.moe_latent_size or 0}

    @classmethod
    def read_rest(cls, file: FileSettings) -> Config:
        file.asked.add("expert_group_count")
        return super().read_rest(file) | {"moe_latent_size": file.maybe("moe_latent_size") or None}
