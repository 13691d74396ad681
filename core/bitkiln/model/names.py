"""A tensor has two names: its key in the file, and its parameter path in the model."""

import re
from collections.abc import Iterable, Mapping

from bitkiln.compat.transformers import key_converter, may_be_missing
from bitkiln.model import experts
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.tensors import FLOATS, TensorInfo

_EXPERT = re.compile(r"\.experts\.(\d+)\.(\w+)\.weight$")


class Names:
    def __init__(self, skeleton: Skeleton, keys: Iterable[str]) -> None:
        self.skeleton = skeleton
        self._stock = key_converter(skeleton.module, skeleton.tensors)
        self._stacks: dict[tuple[str, str], tuple[str, bool]] = {}
        self._experts: dict[str, tuple[int, str]] = {}
        self.paths: dict[str, str] = {}
        """The path of each key that the model takes. Fused experts' keys share one path."""
        self.converted: set[str] = set()
        """Keys that the loader stacks, splits or permutes, so that their shapes may differ."""
        self.loose: set[str] = set()
        """Experts' matrices that belong in a stack, and that the loader does not put there."""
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
                    if found := _EXPERT.search(key):
                        self._experts[key] = (int(found[1]), found[2])
                        if self.is_loose(key):
                            self.loose.add(key)

    def _convert(self, key: str) -> tuple[str, bool]:
        path, _ = self._stack_of(key)
        return (path, True) if path else self._stock(key)

    def is_loose(self, key: str) -> bool:
        return self._stack_of(key)[1]

    def _stack_of(self, key: str) -> tuple[str, bool]:
        """The stack that an expert's matrix belongs in, if any, and whether it is loose."""
        if not (found := _EXPERT.search(key)):
            return "", False
        # All experts of a layer are alike, and a large model has tens of thousands.
        prefix, projection = alike = key[: found.start()], found[2]
        if alike not in self._stacks:
            path, converted = self._stock(key)
            if path in self.skeleton.tensors:
                self._stacks[alike] = (path if converted else "", False)
            else:
                path = self._loose_stack(prefix, projection)
                self._stacks[alike] = (path, bool(path))
        return self._stacks[alike]

    def _loose_stack(self, prefix: str, projection: str) -> str:
        down = self._stock(f"{prefix}.experts.down_proj")[0]
        known = (*experts.GATE, *experts.UP, *experts.DOWN, experts.GATE_UP)
        if down not in self.skeleton.tensors or projection not in known:
            return ""
        owner = down.rpartition(".")[0]
        module = self.skeleton.module.get_submodule(owner)
        if experts.is_interleaved(module) and projection in experts.GATE + experts.UP:
            return ""
        return f"{owner}.{experts.stack_name(module, projection)}"

    def path_of(self, name: str) -> str | None:
        """The parameter path for any file key or path, in this checkpoint or not."""
        path, _ = self._convert(name)
        return path if path in self.skeleton.tensors else None

    def renamed(self, name: str) -> str:
        """As the loader would spell it, whether or not the model has such a tensor."""
        return self._convert(name)[0]

    def expert_of(self, key: str) -> tuple[int, str] | None:
        """The number and projection of a matrix that the loader fuses with other experts'."""
        return self._experts.get(key)

    def module_of(self, key: str) -> str:
        """The path of the layer that owns `key`. One expert's matrix counts as a layer."""
        parent = self.paths.get(key, key).rpartition(".")[0]
        if expert := self.expert_of(key):
            return f"{parent}.{expert[0]}.{expert[1]}"
        return parent


def natural_order(key: str) -> list[tuple[int, int | str]]:
    """Sorts layers.2 before layers.10."""
    return [(0, int(part)) if part.isdecimal() else (1, part) for part in key.split(".")]


def first_misfit(names: Names, infos: Mapping[str, TensorInfo]) -> str | None:
    """The first missing or misshapen tensor, in words, or None. Extra tensors are allowed."""
    if missing := missing_paths(names):
        more = f" and {len(missing) - 1:,} more tensors are" if len(missing) > 1 else " is"
        return f"{missing[0]}{more} missing"
    for path, keys in names.keys.items():
        wanted = names.skeleton.tensors[path]
        for key in keys:
            if wanted.is_floating_point() and wanted.ndim > 1 and infos[key].dtype not in FLOATS:
                return f"{key} holds {infos[key].dtype} values and not floating-point weights"
        if names.expert_of(keys[0]):
            shapes = {infos[key].shape for key in keys}
            if sum(infos[key].numel for key in keys) != wanted.numel() or len(shapes) > 1:
                return f"the experts behind {path} do not add up to {list(wanted.shape)}"
        elif keys[0] not in names.converted:
            if len(keys) > 1:
                return f"{keys[0]} and {keys[1]} are two copies of one parameter"
            if (shape := infos[keys[0]].shape) != tuple(wanted.shape):
                return f"{keys[0]} is {list(shape)} and the model needs {list(wanted.shape)}"
    return None


def unused_weights(names: Names, keys: Iterable[str]) -> list[str]:
    """The weights that the model has no place for. Old masks and tables do not count."""
    return [key for key in keys if key not in names.paths and key.endswith("weight")]


def missing_paths(names: Names) -> list[str]:
    skeleton = names.skeleton
    supplied = {skeleton.ties.get(path, path) for path in names.keys}
    # A key that the loader splits is listed under the first of the siblings that it fills.
    split = {
        path.rsplit(".", 2)[0]
        for key in names.converted
        if not names.expert_of(key) and (path := names.paths[key])
    }
    return [
        path
        for path, _ in skeleton.module.named_parameters(remove_duplicate=False)
        if skeleton.ties.get(path, path) not in supplied
        and path.rsplit(".", 2)[0] not in split
        and not may_be_missing(skeleton.module, path)
        # Encoders are often saved without these two, which inference does not use.
        and "pooler" not in path.split(".")
        and not path.endswith("masked_spec_embed")
    ]
