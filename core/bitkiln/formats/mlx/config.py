"""A text model's config as mlx-lm reads it.

mlx-lm ignores settings that it does not know, and has its own defaults for absent ones. So every
default is written out, and a setting that it would ignore is refused or noted.
"""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bitkiln.formats.mlx.families import FAMILIES, MULTIMODAL
from bitkiln.model.attention import even_head_size, full_period, head_size, sliding_window
from bitkiln.model.config import without_redirects
from bitkiln.model.skeleton import CAUSAL, VISION_LANGUAGE, Skeleton
from bitkiln.records.tensors import CONFIG_NAMES

# These mean nothing to the stock model, and would change or replace mlx-lm's.
_STRAY = ("rope_traditional", "model_file", "auto_map", "quantize_activations")
_FROM_ROPE = ("partial_rotary_factor", "original_max_position_embeddings")


class Settings:
    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        self._text = skeleton.config.get_text_config(decoder=True)
        self.family = FAMILIES[self._text.model_type]
        ropes = self._text.rope_parameters
        self._rope: dict[str, Any] = ropes.get("full_attention", ropes)
        self._local_rope: dict[str, Any] = ropes.get("sliding_attention", {})

    def obstacle(self, tied: bool) -> str | None:
        """A setting with which mlx-lm would not compute this model."""
        text, family = self._text, self.family
        found = text.to_dict() | {"tie_word_embeddings": tied}
        for name, values in family.assumes.items():
            if found.get(name) not in (None, *values):
                return f"{name} = {found[name]}"
        if self._rope["rope_type"] not in family.ropes:
            return f"rope_type = {self._rope['rope_type']}"
        if self._local_rope.get("rope_type", "default") != "default":
            return "scaled positions in its sliding layers"
        if self._rope.get("attention_factor") is not None or self._rope.get("truncate") is False:
            return "attention_factor or truncate among its rope settings"
        if not family.reads_head_dim and head_size(text) != even_head_size(text):
            return f"head_dim = {head_size(text)}"
        if family.period and not full_period(text):
            return "layer_types that follow no regular pattern"
        if text.model_type == "gemma2" and not (
            text.attn_logit_softcapping and text.final_logit_softcapping
        ):
            return "logits that are not soft-capped"
        return None

    def notes(self) -> list[str]:
        notes, text = [], self._text
        if not self.family.slides and (window := sliding_window(text)):
            notes.append(
                f"mlx-lm has no sliding window for {text.model_type}, so it departs from the "
                f"original beyond {window:,} tokens."
            )
        if self._rope["rope_type"] == "longrope":
            notes.append(
                "mlx-lm uses this model's long-context positions at every length, so it departs a "
                "little from the original on short text."
            )
        return notes

    def config(self, tied: bool) -> dict[str, Any]:
        text, family, rope = self._text, self.family, self._rope
        dtype = CONFIG_NAMES[self._skeleton.dtype]
        config = without_redirects(text.to_diff_dict())
        stray = _STRAY if hasattr(type(text), "layer_types") else (*_STRAY, "layer_types")
        config = {name: value for name, value in config.items() if name not in stray}
        config |= {
            "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text.model_type]],
            "dtype": dtype,
            "torch_dtype": dtype,
            "tie_word_embeddings": tied,
            "head_dim": head_size(text),
            "rope_theta": rope["rope_theta"],
        }
        if eos := getattr(self._skeleton.config, "eos_token_id", None):
            config["eos_token_id"] = eos
        if rope["rope_type"] != "default":
            config["rope_scaling"] = rope | {"type": rope["rope_type"]}
        if self._local_rope:
            config["rope_local_base_freq"] = self._local_rope["rope_theta"]
        config |= {name: rope[name] for name in _FROM_ROPE if name in rope}
        if family.period:
            config[family.period] = full_period(text)
        if family.experts == "mlp":
            config["num_experts"] = text.num_experts
        return config


def is_known(skeleton: Skeleton) -> bool:
    text = skeleton.config.get_text_config(decoder=True)
    kind = VISION_LANGUAGE if skeleton.model_type in MULTIMODAL else CAUSAL
    alone = kind == VISION_LANGUAGE or text.model_type == skeleton.model_type
    return skeleton.kind == kind and alone and text.model_type in FAMILIES and not skeleton.remote
