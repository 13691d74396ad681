"""Scales for activations and the KV cache, which a dense model has no place for."""

import re
from dataclasses import replace
from functools import partial

from bitkiln.formats.reading.packed import Packed, Unreadable
from bitkiln.records.tensors import FLOATS
from bitkiln.storage.tensors.source import TensorSource

_SCALE = re.compile(r"(input|output|activation|q|k|v|kv|prob)_((global_)?scale|zero_point)")


def with_runtime_scales(weights: list[Packed], stored: TensorSource) -> list[Packed]:
    """Each such scale becomes a part of its module's weight, or of the first weight inside it."""
    scales = [key for key in stored.infos if _SCALE.fullmatch(key.rpartition(".")[2])]
    if not scales:
        return weights
    found = {weight.key: weight for weight in weights}
    dense = [
        key
        for key, info in stored.infos.items()
        if key.endswith(".weight") and info.dtype in FLOATS and len(info.shape) == 2
    ]
    owners: dict[str, str] = {}
    for key in (*found, *dense):
        module = key
        while module := module.rpartition(".")[0]:
            owners.setdefault(module, key)
    for scale in scales:
        if (key := owners.get(scale.rpartition(".")[0], "")) == "":
            raise Unreadable(f"{scale} belongs to no weight")
        if key not in found:
            info = stored.infos[key]
            found[key] = Packed(key, info.shape, (key,), "", partial(stored.read, key))
        found[key] = replace(found[key], parts=(*found[key].parts, scale))
    return list(found.values())
