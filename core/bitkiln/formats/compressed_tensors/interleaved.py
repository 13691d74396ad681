"""vLLM's names for packed experts with interleaved gate and up rows, as in gpt-oss.

It loads them only as `experts.N.w13_weight_packed` and the like, and takes no `weight_shape`.
"""

import re

from bitkiln.storage.tensors.safetensors import Safetensors
from bitkiln.storage.tensors.source import TensorSource

_SHORT = {"gate_up_proj": "w13", "down_proj": "w2"}
_LONG = {short: long for long, short in _SHORT.items()}
_IN_VLLM = re.compile(r"(?<=\d\.)(w13|w2)_(?=weight_(packed|scale)$)")


def to_vllm(key: str) -> str | None:
    expert, projection, part = key.rsplit(".", 2)
    return None if part == "weight_shape" else f"{expert}.{_SHORT[projection]}_{part}"


def from_vllm(stored: TensorSource) -> TensorSource:
    if not isinstance(stored, Safetensors) or not any(map(_IN_VLLM.search, stored.infos)):
        return stored
    named = stored.entries.items()
    return stored.with_entries({_IN_VLLM.sub(_long, key): entry for key, entry in named})


def _long(found: re.Match[str]) -> str:
    return f"{_LONG[found[1]]}."
