"""Shrinking a config to a few narrow layers that keep every kind of block it has.

Heads keep their size, so that everything about positions stays valid. Only their number falls.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from bitkiln.model.skeleton import Skeleton

VOCABULARY = 384
# Every group size and block divides these. An expert's matrix spans several blocks.
_NARROW, _INNER = 128, 256
_EXPERTS = 4

_DEPTH = re.compile(r"(num_hidden_|num_|n_)layers?|depth|(num_)?(en|de)coder_layers")
_HIDDEN = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim")
_HEADS = re.compile(r"(\w+_)?(num|n)_(\w+_)?heads?(_kv|_per_layer)?|\w*attention_heads")
_MAIN_HEADS = ("num_attention_heads", "num_heads", "n_head", "n_heads", "encoder_attention_heads")
_WIDTH = re.compile(r"\w*(size|dim|rank|width|channels)(_mlp)?|d_(model|ff|inner)|n_(embd|inner)")
_KEPT_WIDTH = re.compile(r"head_(dim|size)|image|patch|window|kv_channels|state|batch")
_INNER_WIDTH = re.compile(r"intermediate|ff|inner|mlp")
_PER_LAYER = re.compile(r"layer|pattern|type|size|ratio|limit|freq|theta|factors$")
_AT_MOST = {
    r"(moe_)?(num|n)_(local_|routed_|zero_)?experts": _EXPERTS,
    r"num_experts_per_tok\w*|experts_per_token|top_k_experts|moe_(k|top_?k)": 2,
    r"(mamba_)?n_groups?|topk_group|\w*num_groups|o_groups|n_shared_experts": 1,
    r"\w*vocab_size\w*|num_embeddings": VOCABULARY,
    r"(mamba_)?chunk_size|\w*_iters": 16,
    r"max_position_embeddings|n_positions": 1 << 20,
}


def shrink(skeleton: Skeleton) -> dict[str, Any]:
    """The small config. It may not build, since fields are recognised by their names."""
    config = json.loads(skeleton.config.to_json_string(use_diff=False))
    depths: dict[int, int] = {}
    for path in skeleton.stacks:
        kinds = list(map(_kind, skeleton.module.get_submodule(path)))
        depths[len(kinds)] = max(depths.get(len(kinds), 0), _covering(kinds))
    widths: dict[int, int] = {}
    for section in _sections(config):
        hidden = _first(section, _HIDDEN)
        widths.setdefault(hidden, _narrow_hidden(hidden, _first(section, _MAIN_HEADS), section))
    for section in _sections(config):
        _cut_layers(section, depths)
        _narrow(section, widths)
    return dict(config, architectures=[skeleton.architecture])


def kinds_of_block(skeleton: Skeleton) -> set[object]:
    stacks = map(skeleton.module.get_submodule, skeleton.stacks)
    return {_kind(block) for stack in stacks for block in stack}


def _kind(block: nn.Module) -> object:
    """A block's modules and their classes, ignoring sizes and the number of experts."""
    parts = ((name, type(part).__name__) for name, part in block.named_modules())
    return frozenset((re.sub(r"\d+", "", name), kind) for name, kind in parts)


def _covering(kinds: list[Any]) -> int:
    """How many first layers include every kind of block. At least two, if there are two."""
    return max(*(kinds.index(kind) + 1 for kind in kinds), min(len(kinds), 2))


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config and all those nested in it, with the text model's first."""
    inner = sorted(config.items(), key=lambda item: item[0] != "text_config")
    found = [s for _, value in inner if isinstance(value, dict) for s in _sections(value)]
    return [*found, config] if "text_config" in config else [config, *found]


def _first(section: Mapping[str, Any], names: tuple[str, ...]) -> int:
    return next((section[name] for name in names if type(section.get(name)) is int), 0)


def _narrow_hidden(hidden: int, heads: int, section: Mapping[str, Any]) -> int:
    if not heads or hidden % heads:
        return min(hidden, _NARROW)
    head = hidden // heads
    free = section.get("head_dim") not in (None, head) or "kv_lora_rank" in section
    # A vision tower stays dense, so no group size has to divide it.
    unit = 1 if "patch_size" in section else _NARROW
    return min(hidden, _NARROW if free else math.lcm(2 * head, unit))


def _cut_layers(section: dict[str, Any], depths: Mapping[int, int]) -> None:
    """Keep the first layers, so that every rule about a layer's number still holds."""
    counts = [key for key, value in section.items() if _DEPTH.fullmatch(key) and value in [*depths]]
    lists = {k: v for k, v in section.items() if isinstance(v, list) and len(v) in depths}
    depth = section[counts[0]] if counts else len(lists.get("layers_block_type", ()))
    if not depth:
        return
    lists = {key: value for key, value in lists.items() if len(value) == depth}
    named = (_covering(v) for v in lists.values() if all(isinstance(one, str) for one in v))
    kept = max([depths[depth], *named])
    # Gemma 4 makes its last layer attend to everything, whatever the list says.
    if (kinds := lists.get("layer_types")) and "per_layer_config" in section:
        kept = kinds.index(kinds[-1], kept - 1) + 1
    for key, value in section.items():
        if key in counts and value == depth:
            section[key] = kept
        elif isinstance(value, list) and re.search(r"layers$|ind(ex|ic)es|layer_(ids|idx)", key):
            numbered = all(type(one) is int for one in value) and len(set(value)) == len(value)
            section[key] = [n for n in value if n < kept] if numbered else value[:kept]
        elif (key in lists and _PER_LAYER.search(key)) or (type(value) is str and "pattern" in key):
            section[key] = value[:kept]
        elif key == "per_layer_config" and isinstance(value, dict):
            section[key] = {n: own for n, own in value.items() if int(n) < kept}
        elif key == "num_kv_shared_layers" and value:
            section[key] = max(value - depth + kept, 0)


def _narrow(section: dict[str, Any], widths: Mapping[int, int]) -> None:
    before = dict(section)
    hidden, heads = _first(before, _HIDDEN), _first(before, _MAIN_HEADS)

    def narrowed(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [narrowed(key, one) for one in value]
        if type(value) is not int or value <= 0:
            return value
        if re.search(r"token_(id|index)s?$|_(start|end)_index$", key):
            return value if value < VOCABULARY else 3
        if most := next((n for name, n in _AT_MOST.items() if re.fullmatch(name, key)), 0):
            return min(value, most)
        if _HEADS.fullmatch(key):
            tied = value == heads and widths[hidden] * heads % hidden == 0
            fewer = max(widths[hidden] * heads // hidden, 2) if tied else 2
            grouped = re.search("key_value|kv|linear_num_key", key) and value != heads
            return min(value, 1 if grouped else fewer)
        if not _WIDTH.fullmatch(key) or _KEPT_WIDTH.search(key):
            return value
        inner = _INNER_WIDTH.search(key)
        return min(value, _INNER) if inner else widths.get(value, min(value, _INNER))

    section.update({key: narrowed(key, value) for key, value in before.items()})
    _fit_mamba(section, before)


def _fit_mamba(section: dict[str, Any], before: Mapping[str, Any]) -> None:
    """Mamba's heads must just fill its inner width."""
    for count, size, expand in (
        ("mamba_n_heads", "mamba_d_head", "mamba_expand"),
        ("num_heads", "head_dim", "expand"),
    ):
        if all(type(before.get(name)) is int for name in (count, size, expand)):
            inner = int(before[expand] * section["hidden_size"])
            if before.get("mamba_d_ssm"):
                section["mamba_d_ssm"] = inner
            section[size] = math.gcd(before[size], inner)
            section[count] = inner // section[size]
