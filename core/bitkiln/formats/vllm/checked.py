"""Which outputs of each family vLLM has loaded, as benchmarks/families/run.py records it."""

import json
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from bitkiln.model.experts import has_experts
from bitkiln.model.skeleton import Skeleton

RECORD = Path(__file__).with_name("checked.json")
LOADS_LIKE = {"fp4": "nf4", "w8a16": "w4a16"}
"""Types that vLLM loads by the same code as a checked one."""


def family_of(skeleton: Skeleton) -> str:
    """vLLM picks its class by the architecture, and has other code for experts."""
    return skeleton.architecture + " with experts" * has_experts(skeleton)


def lacking(skeleton: Skeleton, config: Mapping[str, Any], keys: Collection[str]) -> str | None:
    """A config entry or tensor that this source lacks, and that only vLLM needs."""
    needs = _record()["needs"].get(family_of(skeleton), {})
    text = config.get("text_config") or {}
    absent = [n for n in needs.get("config", ()) if config.get(n) is None and text.get(n) is None]
    if absent:
        return f"{' and '.join(absent)} in config.json"
    unnamed = (part for part in needs.get("keys", ()) if not any(part in key for key in keys))
    return next((f"tensors named {part}*" for part in unnamed), None)


def verdict(skeleton: Skeleton, quant_type: str) -> bool | None:
    """Whether the output loaded; None if no such output was tried."""
    tried = {} if skeleton.remote else _record()["families"].get(family_of(skeleton), {})
    return tried.get(LOADS_LIKE.get(quant_type, quant_type))


def version() -> str:
    return str(_record()["vllm"])


@cache
def _record() -> Any:
    return json.loads(RECORD.read_bytes())
