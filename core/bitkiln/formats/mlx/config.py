"""A text model's config as mlx-lm reads it.

mlx-lm ignores settings that it does not know, and has its own defaults for absent ones. So every
default is written out, and a setting that it would ignore is refused or noted.
"""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bitkiln.formats.mlx.families import AS_PLAIN, FAMILIES, TEXT_SIDES, family_of
from bitkiln.formats.mlx.towers import TOWERS, Tower
from bitkiln.model.attention import even_head_size, full_period, head_size, sliding_window
from bitkiln.model.config import without_redirects
from bitkiln.model.skeleton import CAUSAL, VISION_LANGUAGE, Skeleton
from bitkiln.records.tensors import CONFIG_NAMES

# These mean nothing to the stock model, and would change or replace mlx-lm's.
_STRAY = ("rope_traditional", "model_file", "auto_map", "quantize_activations")
_USUAL_AXES = [11, 11, 10]
_FROM_ROPE = ("partial_rotary_factor", "original_max_position_embeddings")


class Settings:
    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        self._text = skeleton.config.get_text_config(decoder=True)
        self._type = AS_PLAIN.get(self._text.model_type, self._text.model_type)
        self.family = family_of(self._type, getattr(self._text, "num_local_experts", None))
        ropes = getattr(self._text, "rope_parameters", None) or {"rope_type": "default"}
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
        exact_ramp = self._rope.get("truncate") is False and self._type != "gpt_oss"
        if self._rope.get("attention_factor") is not None or exact_ramp:
            return "attention_factor or truncate among its rope settings"
        if not family.reads_head_dim and head_size(text) != even_head_size(text):
            return f"head_dim = {head_size(text)}"
        if self._type == "llama4_text" and not _every_fourth_is_global(text):
            return "no_rope_layers or moe_layers of its own"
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
        if self._rope.get("truncate") is False:
            notes.append(
                "mlx-lm rounds the ends of YaRN's ramp, which this model does not, so its "
                "positions depart a little from the original's."
            )
        return notes

    def config(self, tied: bool) -> dict[str, Any]:
        text, family, rope = self._text, self.family, self._rope
        dtype = CONFIG_NAMES[self._skeleton.dtype]
        config = without_redirects(text.to_diff_dict())
        stray = _STRAY if hasattr(type(text), "layer_types") else (*_STRAY, "layer_types")
        config = {name: value for name, value in config.items() if name not in stray}
        config |= {
            "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[self._type]],
            "model_type": self._type,
            "dtype": dtype,
            "torch_dtype": dtype,
            "tie_word_embeddings": tied,
            **family.further(text),
        }
        if eos := getattr(self._skeleton.config, "eos_token_id", None):
            config["eos_token_id"] = eos
        # For Gemma 4 alone, mlx-lm reads transformers' own rope settings.
        if self._type.startswith("gemma4") or "rope_theta" not in rope:
            return config
        config |= {"head_dim": head_size(text), "rope_theta": rope["rope_theta"]}
        if rope["rope_type"] != "default":
            config["rope_scaling"] = rope | {"type": rope["rope_type"]}
        if self._local_rope:
            config["rope_local_base_freq"] = self._local_rope["rope_theta"]
        config |= {name: rope[name] for name in _FROM_ROPE if name in rope}
        if family.period:
            config[family.period] = full_period(text)
        if family.experts == "mlp" and self._type.startswith("qwen"):
            config["num_experts"] = text.num_experts
            config.setdefault("norm_topk_prob", True)
        return config

    def tower(self) -> Tower | None:
        """None if mlx-vlm would not compute this model."""
        tower, text = TOWERS.get(self._skeleton.model_type), self._text
        if not (tower and tower.plain):
            return tower
        departs = text.attention_bias or text.mlp_bias or head_size(text) != even_head_size(text)
        return (
            None
            if departs or self._skeleton.ties or self._rope["rope_type"] != "default"
            else tower
        )

    def with_tower(self, text: dict[str, Any]) -> dict[str, Any]:
        """The whole model's config around that of `config`, with what mlx-vlm reads elsewhere."""
        kind = self._skeleton.model_type
        whole = without_redirects(self._skeleton.config.to_diff_dict())
        text = text | {"model_type": self._text.model_type}
        if kind.startswith("qwen"):
            rope = {"mrope_section": _USUAL_AXES, **self._rope, "type": self._rope["rope_type"]}
            text |= {"rope_scaling": rope, "rope_parameters": rope}
            whole["vision_config"] |= {"model_type": kind}
        if kind == "gemma4_unified" and (vision := self._skeleton.config.vision_config):
            whole["vision_config"]["model_patch_size"] = vision.model_patch_size
        if kind == "gemma3":
            text["mm_tokens_per_image"] = whole["mm_tokens_per_image"]
            text["rope_global_base_freq"] = text["rope_theta"]
        shared = ("dtype", "torch_dtype", "tie_word_embeddings", "vocab_size")
        top = text if kind == "qwen2_5_vl" else {}
        return top | whole | {name: text[name] for name in shared} | {"text_config": text}


def _every_fourth_is_global(text: Any) -> bool:
    count, step = text.num_hidden_layers, text.interleave_moe_layer_step
    turns = [int(number % 4 != 3) for number in range(count)]
    return bool(text.no_rope_layers == turns and text.moe_layers == [*range(step - 1, count, step)])


def is_known(skeleton: Skeleton) -> bool:
    text = skeleton.config.get_text_config(decoder=True)
    kind = VISION_LANGUAGE if skeleton.model_type in (*TOWERS, *TEXT_SIDES) else CAUSAL
    alone = kind == VISION_LANGUAGE or text.model_type == skeleton.model_type
    known = text.model_type in FAMILIES or text.model_type in AS_PLAIN
    return skeleton.kind == kind and alone and known and not skeleton.remote
