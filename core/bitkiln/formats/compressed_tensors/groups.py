"""Which of a compressed-tensors config's groups a layer was quantized by."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bitkiln.formats.reading.layer import Layer, positive, section
from bitkiln.formats.reading.packed import Unreadable


@dataclass(frozen=True)
class Group:
    bits: int
    kind: str
    symmetric: bool
    strategy: str
    size: tuple[int, int]
    """Rows and columns that share a scale; 0 stands for all of them."""
    targets: tuple[str, ...] = field(compare=False)

    def tile(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return self.size[0] or shape[0], self.size[1] or shape[1]

    def scales(self, shape: tuple[int, ...]) -> tuple[int, int]:
        height, width = self.tile(shape)
        return -(-shape[0] // height), -(-shape[1] // width)


def weight_groups(config: Mapping[str, Any]) -> list[Group]:
    groups = []
    for name, group in section(config, "config_groups").items():
        if not isinstance(group, dict):
            raise Unreadable(f"The config group {name[:80]} does not spell out its scheme")
        if weights := section(group, "weights"):
            groups.append(_group(weights, group.get("targets")))
    return groups


def _group(weights: Mapping[str, Any], targets: object) -> Group:
    width, block = weights.get("group_size"), weights.get("block_structure")
    implied = "tensor" if width is None else "group" if positive(width) else "channel"
    strategy = str(weights.get("strategy") or implied)
    if isinstance(block, str):
        block = [int(side) if side.isdecimal() else 0 for side in block[:20].split("x")]
    bits, kind = positive(weights.get("num_bits", 8)), str(weights.get("type", "int"))
    if strategy in ("tensor", "channel"):
        size = (int(strategy == "channel"), 0)
    elif strategy in ("group", "tensor_group") and positive(width):
        size = (1, positive(width))
    elif strategy == "block" and isinstance(block, list) and len(block) == 2:
        size = (positive(block[0]) or 1, positive(block[1]) or 1)
    else:
        raise Unreadable(f"The config's weight strategy {strategy[:40]} is unknown or incomplete")
    if not 1 <= bits <= 8 or kind not in ("int", "float"):
        raise Unreadable(f"The config's weights are of the type {kind[:40]} with {bits} bits")
    names = tuple(map(str, targets)) if isinstance(targets, list) else ()
    return Group(bits, kind, weights.get("symmetric") is not False, strategy, size, names)


def choose(layer: Layer, groups: list[Group], fits: Callable[[Group], bool]) -> Group:
    """Match by shapes first, since targets name modules, whose paths may differ from keys."""
    fitting = [group for group in groups if fits(group)]
    layer.require(bool(fitting), "has tensors that fit none of the config's groups")
    if len(set(fitting)) == 1:
        return fitting[0]
    # The library's order: exact names, then patterns, then classes.
    targets = [(target, group) for group in fitting for target in group.targets]
    for target, group in sorted(targets, key=lambda pair: ("re:" in pair[0], pair[0])):
        if matches(target, layer.name):
            return group
    by_class = [group for target, group in targets if target == "Linear"]
    layer.require(bool(by_class), "fits several of the config's groups and is a target of none")
    return by_class[-1]


def matches(target: str, name: str) -> bool:
    if not target.startswith("re:"):
        return target == name
    # Unlike `re`, `regex` can time out on an untrusted pattern.
    import regex

    try:
        return regex.match(target.removeprefix("re:"), name, timeout=0.2) is not None
    except (regex.error, TimeoutError):
        raise Unreadable(f"The config's target {target[:80]} is not a usable pattern") from None
