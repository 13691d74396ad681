"""transformers' `rope_parameters` as llama.cpp's settings and tensors, and back."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.gguf.llama_cpp.settings import Config, FileSettings
from bitkiln.formats.reading.packed import Unreadable

DIVISORS, LONG, SHORT = TENSORS = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)
"""Settings that llama.cpp keeps as tensors."""
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
"""Llama 3's own constants, assumed for a file that states none."""

_YARN: dict[str, Any] = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale_all_dim": None,
}
_TRAINED = "original_max_position_embeddings"


def obstacle(rope: Mapping[str, Any], kinds: tuple[str, ...], partial: bool) -> str | None:
    kind = rope.get("rope_type", "default")
    # Dynamic scaling starts only past the context that the file states.
    if kind not in ("default", "dynamic", *kinds):
        return f"llama.cpp cannot scale this family's positions by {str(kind)[:40]}"
    if rope.get("partial_rotary_factor", 1) != 1 and not partial and kind != "proportional":
        return "it rotates only a part of each head"
    for name, assumed in _YARN.items() if kind == "yarn" else ():
        if name == "attention_factor" and rope.get(name) and rope.get("factor"):
            assumed = rope[name] if _is_usual_scale(rope[name], rope["factor"]) else None
        if rope.get(name) not in (None, assumed):
            return f"its YaRN has a {name} of its own, which llama.cpp ignores"
    return None


def _is_usual_scale(scale: float, factor: float) -> bool:
    return math.isclose(scale, 1 + 0.1 * math.log(max(factor, 1)), rel_tol=1e-4)


def context(rope: Mapping[str, Any], stated: int) -> int:
    """Model cards have YaRN added beside an unchanged length, which it then extends."""
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return stated
    return max(stated, min(int(rope["factor"] * rope[_TRAINED]), 2**31 - 1))


def settings(rope: Mapping[str, Any], head_size: int, context: int) -> dict[str, Any]:
    kind = rope.get("rope_type")
    found: dict[str, Any] = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
    }
    if kind not in ("linear", "yarn", "longrope"):
        return found
    factor = float(rope.get("factor") or context / rope[_TRAINED])
    if kind != "linear":
        found["rope.scaling.original_context_length"] = int(rope[_TRAINED])
    if kind != "longrope":
        return found | {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(rope[_TRAINED]))
    return found | {"rope.scaling.attn_factor": float(rope.get("attention_factor") or usual)}


def tables(rope: Mapping[str, Any], head_size: int) -> dict[str, Tensor]:
    if rope.get("rope_type") == "longrope":
        lists = {LONG: rope["long_factor"], SHORT: rope["short_factor"]}
        return {n: torch.tensor(v, dtype=torch.float32, device="cpu") for n, v in lists.items()}
    if rope.get("rope_type") != "llama3":
        return {}
    low, high, trained = (rope[name] for name in LLAMA3)
    steps = torch.arange(head_size // 2, dtype=torch.float64, device="cpu") / (head_size // 2)
    turns = trained / (2 * math.pi * rope["rope_theta"] ** steps)
    unscaled = ((turns - low) / (high - low)).clamp(0, 1)
    return {DIVISORS: (1 / ((1 - unscaled) / rope["factor"] + unscaled)).float()}


def notes(rope: Mapping[str, Any]) -> dict[str, float]:
    """Metadata for the constants behind `tables`, so that they can be read back."""
    if rope.get("rope_type") != "llama3":
        return {}
    return {f"bitkiln.rope.{name}": float(rope[name]) for name in ("factor", *LLAMA3)}


def read(settings: FileSettings, partial: bool) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": settings.maybe("rope.freq_base", 1e4)}
    if partial:
        rope["partial_rotary_factor"] = settings.rotary_share()
    elif settings.rotary_share() != 1:
        raise Unreadable("This GGUF file rotates only a part of each head")
    kind = settings.maybe("rope.scaling.type", "none")
    if settings.has_tensor(DIVISORS) and kind == "none":
        return rope | _read_llama3(settings, rope["rope_theta"])
    if settings.has_tensor(LONG) and kind in ("none", "longrope"):
        long, short = (settings.gguf.decode(key).tolist() for key in (LONG, SHORT))
        return rope | {"rope_type": "longrope", "long_factor": long, "short_factor": short}
    if kind not in ("none", "linear", "yarn") or any(map(settings.has_tensor, TENSORS)):
        raise Unreadable(
            f"This GGUF file scales its positions in an unknown way ({str(kind)[:40]})"
        )
    if kind != "none":
        rope |= {"rope_type": kind, "factor": settings["rope.scaling.factor"]}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = settings["rope.scaling.original_context_length"]
    return rope


def _read_llama3(settings: FileSettings, theta: float) -> Config:
    """The file holds only each frequency's divisor, which the constants must reproduce."""
    found, metadata = settings.gguf.decode(DIVISORS).float(), settings.gguf.metadata
    usual = {"factor": found.max().item(), **LLAMA3}
    rope: Config = {
        name: type(v)(metadata.get(f"bitkiln.rope.{name}", v)) for name, v in usual.items()
    }
    rope |= {"rope_type": "llama3", "rope_theta": theta}
    if not torch.allclose(found, tables(rope, 2 * len(found))[DIVISORS], rtol=1e-4):
        raise Unreadable("This GGUF file's rope_freqs are not those of Llama 3")
    return rope
