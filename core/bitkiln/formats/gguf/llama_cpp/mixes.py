"""The type that `llama-quantize` gives each tensor of a mix."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bitkiln.formats.gguf.codebooks import CODEBOOKS
from bitkiln.formats.gguf.llama_cpp.families.base import EMBEDDING, HEAD

DENSE = ("F16", "BF16")
FALLBACKS = {
    **{"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0"},
    **{"Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"},
    **dict.fromkeys(CODEBOOKS, "IQ4_NL"),
}
"""The types for rows whose length is no multiple of 256."""
IN_SUPER_BLOCKS = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
IN_BLOCKS = ("Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
"""A size budget's choices: the first for rows of a multiple of 256, the second for others."""

_IN_FP32 = re.compile(
    r"_norm|ffn_gate_inp|position_embd|token_types|^cls\.|ssm_conv1d|shortconv\.conv\."
)
_BASES = {"IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S"}
_RAISED = {
    **dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS"), "Q2_K"),
    **dict.fromkeys(("IQ2_S", "IQ2_M"), "IQ3_S"),
}
"""The mixes under 3 bits in codebooks, each with the type of its more sensitive tensors."""
_VALUES = re.compile(r"blk\.\d+\.attn_(v|qkv)\.weight")


def stays_fp32(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) < 2 or not name.endswith(".weight") or bool(_IN_FP32.search(name))


def stays_dense(name: str, shape: tuple[int, ...]) -> bool:
    return name == "per_layer_model_proj.weight" or all(side == 1 for side in shape[:-1])


@dataclass(frozen=True)
class Mix:
    label: str
    architecture: str
    settings: Mapping[str, Any]
    calibrated: bool
    """A calibrated file has the types of one that is made with an importance matrix."""

    def types(self, names: list[str]) -> dict[str, str]:
        """The preferred type of each of a file's tensors, before any fallback for its shape."""
        values = sorted(filter(_VALUES.fullmatch, names), key=_layer)
        places = {name: place for place, name in enumerate(values)}
        downs = sorted(
            (name for name in names if ".ffn_down" in name and name.endswith(".weight")), key=_layer
        )
        early = downs[: self.settings["block_count"] // 8]
        tied, types = HEAD not in names, {}
        for name in names:
            chosen: str | None
            if name == HEAD or (tied and name.endswith(EMBEDDING)):
                chosen = self._head()
            elif name.endswith(EMBEDDING):
                chosen = "IQ3_S" if self.label == "IQ3_XXS" else _RAISED.get(self.label)
            elif self.label in _RAISED:
                chosen = self._in_smallest(name, name in places, name in early)
            elif name in places:
                chosen = self._values(places[name], len(places))
            elif ".ffn_down" in name:
                chosen = self._down(_layer(name), self.settings["block_count"])
            elif ".attn_output." in name:
                chosen = self._attention_output()
            else:
                chosen = self._other(name)
            types[name] = chosen or self._base
        return types

    @property
    def _base(self) -> str:
        return _BASES.get(self.label) or re.sub("_K_[SML]$", "_K", self.label)

    @property
    def _eight_experts(self) -> bool:
        return self.settings.get("expert_count") == 8

    @property
    def _heads_per_key(self) -> int:
        """Query heads for each key head in the first block. Zero if that has no attention."""
        heads = self.settings["attention.head_count"]
        keys = self.settings.get("attention.head_count_kv", heads)
        first = keys[0] if isinstance(keys, list) else keys
        return int(first and heads // first)

    def _head(self) -> str:
        if self.label in (*_RAISED, "IQ3_XXS") and not self.settings["embedding_length"] % 256:
            return "Q5_K"
        return "Q8_0" if self.label == "Q8_0" else "Q6_K"

    def _in_smallest(self, name: str, values: bool, early: bool) -> str | None:
        if values and (self._heads_per_key >= 4 or self.settings.get("expert_count", 0) >= 4):
            return "Q4_K"
        if values or early:
            return _RAISED[self.label]
        if ".attn_output." in name:
            raised = {"IQ1_S": "IQ2_XXS", "IQ1_M": "IQ2_XXS", "IQ2_S": "IQ3_S", "IQ2_M": "IQ3_S"}
            return "Q5_K" if self._eight_experts else raised.get(self.label)
        return "Q4_K" if ".attn_k." in name and self._eight_experts else None

    def _other(self, name: str) -> str | None:
        if ".attn_k." in name and self._eight_experts:
            return "Q8_0"
        if ".attn_k." in name or ".attn_q." in name:
            return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}.get(self.label)
        count, widening = self.settings["block_count"], ".ffn_gate" in name or ".ffn_up" in name
        lowered = (
            widening and self.label == "IQ3_XS" and count // 8 <= _layer(name) < 7 * count // 8
        )
        return "IQ3_XXS" if lowered else None

    def _values(self, place: int, count: int) -> str:
        if self._eight_experts:
            return "Q8_0"
        shared = self._heads_per_key >= 4
        chosen = {
            "Q2_K": "Q4_K" if shared else "Q3_K",
            **dict.fromkeys(("Q2_K_S", "IQ3_XXS", "IQ3_XS", "IQ3_S"), shared and "Q4_K"),
            "IQ3_M": "Q4_K",
            "Q3_K_M": "Q5_K" if place < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            **dict.fromkeys(("IQ4_NL", "IQ4_XS"), shared and "Q5_K"),
            "Q4_K_S": place < 4 and "Q5_K",
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), _favoured(place, count) and "Q6_K"),
        }.get(self.label) or self._base
        like_70b = self.settings["block_count"] == 80 and (
            self.architecture == "qwen2"
            or (self.architecture == "llama" and self._heads_per_key > 1)
        )
        return "Q5_K" if like_70b and chosen in ("Q3_K", "Q4_K") else str(chosen)

    def _down(self, layer: int, count: int) -> str | None:
        if self.label in ("Q4_K_M", "Q5_K_M"):
            return "Q6_K" if _favoured(layer, count) else None
        everywhere = {"Q2_K": "Q3_K", "Q3_K_L": "Q5_K"}
        everywhere["Q3_K_M"] = "Q5_K" if layer < count // 16 else "Q4_K"
        if self._eight_experts and _favoured(layer, count):
            everywhere["IQ3_M"] = "Q4_K"
        early = {"Q4_K_S": "Q5_K", "Q2_K_S": "Q4_K", "IQ3_M": "Q4_K"}
        if self.calibrated:
            early |= {"Q4_0": "Q4_1", "Q5_0": "Q5_1"}
        else:
            early |= {"IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}
        return (everywhere | early if layer < count // 8 else everywhere).get(self.label)

    def _attention_output(self) -> str | None:
        if self._eight_experts:
            raised = self._base in ("Q2_K", "Q3_K", "Q4_K", "IQ4_NL", "IQ4_XS", *CODEBOOKS)
            return "Q5_K" if raised and self.label not in ("Q3_K_L", "Q2_K_S") else None
        wider = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
        return (wider | {"IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K"}).get(self.label)


def _layer(name: str) -> int:
    return int(name.split(".")[1])


def _favoured(place: int, count: int) -> bool:
    """Whether a layer gets more bits: the first and last eighth do, and every third between."""
    return not count // 8 <= place < 7 * count // 8 or (place - count // 8) % 3 == 2
