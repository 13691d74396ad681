"""Maps changes of a model's parameters to edits of the tensors in the base's files."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from bitkiln.model.adapter.changes import RIGHT_BASE, Change, Changes, Place, rearranged
from bitkiln.model.adapter.checks import (
    SAVE_EMBEDDINGS,
    Infos,
    check_float,
    check_shapes,
    is_stacked,
)
from bitkiln.model.adapter.keys import A
from bitkiln.model.adapter.settings import release
from bitkiln.model.adapter.ties import Twins
from bitkiln.model.names import Names
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import FLOATS, TensorInfo

# Where each projection lies in a fused gate_up_proj.
_HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


@dataclass(frozen=True)
class Cut:
    """One expert's rows in a fused parameter."""

    expert: int
    rows: slice


@dataclass
class Edit:
    """How to make one tensor of the merged model. `start` is the base's key to begin from."""

    info: TensorInfo
    start: str | None
    change: Change = field(default_factory=Change)
    cut: Cut | None = None
    twins: list[Twins] = field(default_factory=list)


class Layout:
    """`edits` is by file key. `before` is the model without the adapter's new sizes."""

    def __init__(self, base: Infos, names: Names, adapter: Infos, before: Skeleton) -> None:
        self._base, self._names, self._adapter, self._before = base, names, adapter, before
        self._tensors = names.skeleton.tensors
        sizes: Counter[str] = Counter()
        for info in base.values():
            sizes[info.dtype] += info.numel
        self._dtype = max(FLOATS, key=sizes.__getitem__)
        self.edits: dict[str, Edit] = {}

    def keys(self, path: str) -> list[str]:
        return self._names.keys.get(path, [])

    def add(self, place: Place, change: Change) -> None:
        """Change a parameter that the base holds, or that the adapter holds whole."""
        shape = tuple(self._tensors[place.path].shape)
        keys = self.keys(place.path)
        if place.expert:
            self._add_expert(place, change)
            return
        check_shapes(change, shape, self._adapter)
        if not keys and not change.whole:
            raise BitkilnError(
                f"The adapter changes {place.path}, which is not in the base's files. {RIGHT_BASE}"
            )
        if not keys:
            self.supply(place.path, change, None)
        elif all(map(self._names.expert_of, keys)):
            for key, cut in self._cuts(keys, shape):
                self._put(key, Edit(self._base[key], key, change, cut))
        elif len(keys) > 1 and len(shape) > 2:
            raise rearranged(place.path)
        else:
            for key in keys:
                if key in self._names.converted and not self._loads_as_stored(key, shape):
                    raise rearranged(place.path)
                self._put(key, self._edit(place.path, change, key))

    def supply(self, path: str, change: Change, start: str | None) -> None:
        """Add a parameter that has no key in the base, beginning from one that it was tied to."""
        check_shapes(change, tuple(self._tensors[path].shape), self._adapter)
        self._put(path, self._edit(path, change, start))

    def resize_the_rest(self) -> None:
        """Resize the vocabulary-sized tensors that the adapter does not hold."""
        for key, path in self._names.paths.items():
            if key not in self.edits and self._resized(key, path):
                self._put(key, self._edit(path, Change(), key))

    def _resized(self, key: str, path: str) -> bool:
        old = self._before.tensors.get(path)
        return old is not None and self._base[key].shape == old.shape != self._tensors[path].shape

    def _edit(self, path: str, change: Change, start: str | None) -> Edit:
        shape = tuple(self._tensors[path].shape)
        dtype = self._base[start].dtype if start else self._dtype
        if change.whole:
            if dtype in FLOATS:
                check_float(change.whole, self._adapter[change.whole])
            return Edit(TensorInfo(shape, dtype), None, change)
        if start and self._base[start].shape != shape:
            self._check_resize(start, path, shape)
        return Edit(TensorInfo(shape, dtype), start, change)

    def _check_resize(self, key: str, path: str, shape: tuple[int, ...]) -> None:
        stored = self._base[key].shape
        if not self._resized(key, path):
            raise BitkilnError(
                f"{key} has the shape {list(stored)}, and config.json calls for {list(shape)}. "
                "Use the config that was saved with these weights."
            )
        added = _vocabulary(self._names.skeleton) - _vocabulary(self._before)
        if any(new - old not in (0, added) for old, new in zip(stored, shape, strict=True)):
            raise BitkilnError(
                f"The adapter's config.json makes {path} {list(shape)}, but the base's is "
                f"{list(stored)} and the adapter does not hold it. {RIGHT_BASE}"
            )
        # Resizing cuts rows off or adds random ones; only BART's bias grows with zeros.
        if shape > stored and not path.endswith("final_logits_bias"):
            raise BitkilnError(
                f"The adapter grows {path} from {list(stored)} to {list(shape)} but does not hold "
                f"it. {SAVE_EMBEDDINGS} Or add that layer to modules_to_save."
            )

    def _loads_as_stored(self, key: str, shape: tuple[int, ...]) -> bool:
        """Fused experts are at most transposed, which shows in the shape unless it is square."""
        return self._base[key].shape == shape and len(shape) == 3 and shape[1] != shape[2]

    def _add_expert(self, place: Place, change: Change) -> None:
        experts = {self._names.expert_of(key): key for key in self.keys(place.path)}
        if None in experts:
            raise rearranged(place.path)
        if (key := experts.get(place.expert)) is None:
            raise BitkilnError(
                f"The adapter's tensor {change.label} matches no expert in the base. {RIGHT_BASE}"
            )
        check_shapes(change, self._base[key].shape, self._adapter)
        self._put(key, Edit(self._base[key], key, change))

    def _cuts(self, keys: list[str], shape: tuple[int, ...]) -> Iterator[tuple[str, Cut]]:
        experts, rows, columns = shape
        halved = len(keys) == 2 * experts
        height = rows // 2 if halved else rows
        for key in keys:
            number, projection = self._names.expert_of(key) or (experts, "")
            half = _HALVES.get(projection) if halved else 0
            if half is None or number >= experts or self._base[key].shape != (height, columns):
                raise rearranged(key)
            yield key, Cut(number, slice(half * height, (half + 1) * height))

    def _put(self, key: str, edit: Edit) -> None:
        if key in self.edits:
            raise BitkilnError(
                f"The adapter changes {key} twice, under two names. "
                "Save it again with save_pretrained."
            )
        if edit.start:
            check_float(edit.start, self._base[edit.start])
        self.edits[key] = edit


def _vocabulary(skeleton: Skeleton) -> int:
    return getattr(skeleton.config.get_text_config(decoder=True), "vocab_size", None) or 0


def orient_experts(changes: Changes, skeleton: Skeleton, infos: Infos, version: str) -> None:
    """Mark the stacked factors that take a fused parameter as [experts, inputs, outputs]."""
    for place, change in changes.items():
        shape = tuple(skeleton.tensors[place.path].shape)
        if place.expert or not is_stacked(change, shape, infos):
            continue
        if shape[1] != shape[2]:
            change.transposed = infos[change.keys[A]].shape[1] == shape[1]
        else:
            module = skeleton.module.get_submodule(place.path.rpartition(".")[0])
            change.transposed = _read_as_transposed(
                getattr(module, "is_transposed", False), version
            )


def _read_as_transposed(transposed: bool, version: str) -> bool:
    """peft ignored the experts' `is_transposed` before 0.19, and 0.19.0 read it backwards."""
    return release(version) < (0, 19) or transposed != (release(version) == (0, 19, 0))
