"""A tensor has two names: its key in the file, and its parameter path in the model."""

import re
from collections.abc import Iterable

from bitkiln.model import internals
from bitkiln.model.skeleton import Skeleton

_EXPERT = re.compile(r"\.experts\.(\d+)\.(\w+)\.weight$")


class Names:
    def __init__(self, skeleton: Skeleton, keys: Iterable[str]) -> None:
        self.skeleton = skeleton
        self._convert = internals.key_converter(skeleton.module, skeleton.tensors)
        self.paths: dict[str, str] = {}
        """The path of each key that the model takes. Fused experts' keys share one path."""
        self.converted: set[str] = set()
        """Keys that the loader stacks, splits or permutes, so that their shapes may differ."""
        self.keys: dict[str, list[str]] = {}
        """The keys behind each path."""
        # Some renamings keep state, and expect the order in which the stock loader meets keys.
        for key in sorted(keys, key=natural_order):
            path, converted = self._convert(key)
            if path in skeleton.tensors:
                self.paths[key] = path
                self.keys.setdefault(path, []).append(key)
                if converted:
                    self.converted.add(key)

    def path_of(self, name: str) -> str | None:
        """The parameter path for any file key or path, in this checkpoint or not."""
        path, _ = self._convert(name)
        return path if path in self.skeleton.tensors else None

    def expert_of(self, key: str) -> tuple[int, str] | None:
        """The number and projection of a matrix that the loader fuses with other experts'."""
        found = _EXPERT.search(key) if key in self.converted else None
        return (int(found[1]), found[2]) if found else None

    def module_of(self, key: str) -> str:
        """The path of the layer that owns `key`. One expert's matrix counts as a layer."""
        parent = self.paths.get(key, key).rpartition(".")[0]
        if expert := self.expert_of(key):
            return f"{parent}.{expert[0]}.{expert[1]}"
        return parent


def natural_order(key: str) -> list[tuple[int, int | str]]:
    """Sorts layers.2 before layers.10."""
    return [(0, int(part)) if part.isdecimal() else (1, part) for part in key.split(".")]
