"""How vLLM names and fuses layers, which every skip list has to respect."""

import re
from collections.abc import Sequence

from bitkiln.formats.base import kept
from bitkiln.model.names import Names
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.plan import Weight

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj", "query", "key", "value"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_NAMES = {part: fused for fused, parts in _FUSED.items() for part in parts}


def fused_name(module: str) -> str:
    """The layer that vLLM loads this one into: itself, unless it is fused with its siblings."""
    parent, dot, name = module.rpartition(".")
    return parent + dot + _FUSED_NAMES.get(name, name)


def dense_layers(weights: Sequence[Weight], skeleton: Skeleton) -> tuple[list[str], list[str]]:
    """Every dense linear layer by its module path, and by the other names that vLLM may use.

    vLLM mostly names modules as the file does, and has routers and extra layers as linear layers.
    """
    quantized = {weight.module for weight in weights if weight.action == "quantize"}
    paths = [path for path in skeleton.linears if path not in quantized]
    others = []
    for weight in weights:
        # Another class may load a tensor that this one does not use.
        unused = weight.role == "unused" and len(weight.shape) == 2
        is_layer = weight.linear or unused or weight.module in skeleton.linears
        if weight.action == "keep" and is_layer and weight.key.endswith(".weight"):
            others += [weight.module, weight.key.removesuffix(".weight")]
        # A draft model's experts. vLLM asks whether the first of them is quantized.
        elif weight.role == "unused" and weight.module.endswith(".experts"):
            others += [f"{weight.module}.0.{name}_proj" for name in ("gate", "up", "down")]
    known = set(paths)
    return paths, [name for name in dict.fromkeys(others) if name not in known]


def layers_in_views(weights: Sequence[Weight], skeleton: Skeleton) -> tuple[list[str], list[str]]:
    """The dense and the quantized layers, by their paths in `skeleton.views`."""
    keys = [weight.key for weight in weights if weight.action == "quantize"]
    dense: list[str] = []
    quantized: list[str] = []
    for view in skeleton.views:
        names = Names(view, keys)
        if packed := {names.module_of(key): None for key in names.paths}:
            dense += [path for path in view.linears if path not in packed]
            quantized += packed
    return dense, quantized


def dense_parts(weights: Sequence[Weight], dense: Sequence[str]) -> list[str]:
    """Names such as `vision_tower`, under which nothing is quantized.

    They cover a tower wherever vLLM puts it, and however it names the layers inside.
    """
    used = {part for w in weights if w.action == "quantize" for part in w.module.split(".")}
    firsts = (next((p for p in path.split(".")[:-1] if p not in used), "") for path in dense)
    return [name for name in dict.fromkeys(firsts) if name.isidentifier()]


def dense_leaves(weights: Sequence[Weight]) -> list[str]:
    """Names such as `out_proj` that belong only to layers which must stay dense.

    They match such a layer even where vLLM renames its parent, as it does Mamba's.
    """
    quantized = {w.module.rpartition(".")[2] for w in weights if w.action == "quantize"}
    taken = quantized | {*map(fused_name, quantized)}
    leaves = (w.module.rpartition(".")[2] for w in weights if w.role == "special")
    return [name for name in dict.fromkeys(leaves) if name not in taken and name.isidentifier()]


def keep_fused_whole(weights: Sequence[Weight]) -> list[Weight]:
    dense = {weight.bundle for weight in weights if weight.action == "keep" and weight.bundle}
    return [
        kept(weight, "vLLM fuses it with a layer that stays dense")
        if weight.action == "quantize" and weight.bundle in dense
        else weight
        for weight in weights
    ]


def skip_list(weights: Sequence[Weight], skeleton: Skeleton) -> list[str]:
    """Every dense layer, since any list replaces transformers' defaults.

    transformers also skips every path that ends in an entry. vLLM matches whole components and
    dotted prefixes of its own names, in which q/k/v and gate/up are one layer each.
    """
    quantized = [weight.module for weight in weights if weight.action == "quantize"]
    paths, others = dense_layers(weights, skeleton)
    others += [fused_name(name) for name in paths + others]
    others += dense_parts(weights, paths) + dense_leaves(weights)
    dense_in_views, quantized_in_views = layers_in_views(weights, skeleton)
    paths, quantized = paths + dense_in_views, quantized + quantized_in_views

    def shadows(entry: str) -> bool:
        return any(module.endswith(entry) or module.startswith(entry + ".") for module in quantized)

    entries = [f"{re.escape(path)}$" if shadows(path) else path for path in paths]
    # Entries are read as regular expressions, and these names come from the source's files.
    entries += [name for name in others if re.fullmatch(r"[\w.]+", name) and not shadows(name)]
    return list(dict.fromkeys(entries))
