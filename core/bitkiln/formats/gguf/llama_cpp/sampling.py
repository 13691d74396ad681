"""A model's sampling settings, under llama.cpp's names."""

from collections.abc import Mapping
from typing import Any

PREFIX = "general.sampling."
SAMPLING = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: kind(value)
        for name, (key, kind) in SAMPLING.items()
        if type(value := generation.get(name, -1)) in (int, float) and 0 <= value < 1 << 31
    }
