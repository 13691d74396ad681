"""Views of a checkpoint with its experts stacked, or with one tensor for each expert's matrix."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from bitkiln.compat.transformers import saved_key
from bitkiln.model import experts
from bitkiln.model.names import Names
from bitkiln.records.tensors import Span, TensorInfo
from bitkiln.storage.tensors.source import TensorSource


class _View(TensorSource):
    """Passes through the tensors that `base` has under the same key."""

    def __init__(self, base: TensorSource) -> None:
        self.base = base

    def chunks(self, key: str) -> Iterator[Tensor]:
        return self.base.chunks(key) if key in self.base.infos else super().chunks(key)

    def is_edited(self, key: str) -> bool:
        return key in self.base.infos and self.base.is_edited(key)

    def sample(self, key: str) -> bytes | None:
        return self.base.sample(key) if key in self.base.infos else None


@dataclass(frozen=True)
class _Piece:
    stack: str
    expert: int
    rows: slice
    transposed: bool


class Unstacked(_View):
    """Each stack as matrices [outputs, inputs] under `experts.N.gate_proj.weight` and the like."""

    def __init__(self, base: TensorSource, names: Names) -> None:
        super().__init__(base)
        self._pieces: dict[str, _Piece] = {}
        infos: dict[str, TensorInfo] = {}
        for key, info in base.infos.items():
            if not (parts := _split(key, base.infos, names)):
                infos[key] = info
            for name, piece in parts.items():
                self._pieces[name] = piece
                width = info.shape[1 if piece.transposed else 2]
                infos[name] = replace(info, shape=(piece.rows.stop - piece.rows.start, width))
        self.infos = infos
        self.differs = bool(self._pieces)
        # For a source that reads only whole stacks. An expert's matrices are in two of them.
        self._whole, self._reading = lru_cache(2)(base.read), threading.Lock()

    def read(self, key: str) -> Tensor:
        if not (piece := self._pieces.get(key)):
            return self.base.read(key)
        if (matrix := self.base.read_slice(piece.stack, piece.expert)) is None:
            with self._reading:
                matrix = self._whole(piece.stack)[piece.expert]
        matrix = matrix.T if piece.transposed else matrix
        return matrix[piece.rows].clone(memory_format=torch.contiguous_format)

    def spans(self, key: str) -> list[Span]:
        piece = self._pieces.get(key)
        return self.base.slice_spans(piece.stack, piece.expert) if piece else self.base.spans(key)


def _split(key: str, infos: Mapping[str, TensorInfo], names: Names) -> dict[str, _Piece]:
    """A stack's matrices by key. Empty for another tensor, or a stack of unknown layout."""
    path, info = names.paths.get(key, ""), infos[key]
    owner, _, stack = path.rpartition(".")
    if len(info.shape) != 3 or not owner.endswith(".experts"):
        return {}
    module, wanted = names.skeleton.module.get_submodule(owner), names.skeleton.tensors[path].shape
    turned = info.shape != wanted
    if turned and (key not in names.converted or info.shape != (wanted[0], wanted[2], wanted[1])):
        return {}
    if wanted[1] == wanted[2] and key in names.converted:
        # A square stack's shape cannot tell, so it is taken to match the layer's other stack.
        both = (f"{owner}.{name}" for name in (experts.GATE_UP, experts.DOWN[0]))
        turned = any(
            len(shape := infos[other].shape) == 3 and shape != names.skeleton.tensors[own].shape
            for own in both
            for other in names.keys.get(own, ())
        )
    transposed = experts.is_transposed(module) != turned
    # Granite's stacks are stored as siblings of `experts`, and not inside it.
    beside = key.removesuffix(".weight").rpartition(".")[0].removesuffix(".experts") + ".experts"
    spellings = [experts.projections(module, stack)]
    spellings.append(tuple(_NUMBERED.get(name, name) for name in spellings[0]))
    fitting = [
        (prefix, parts)
        for prefix in (beside, owner)
        for parts in spellings
        if parts and names.path_of(f"{prefix}.0.{parts[0]}.weight") == path
    ]
    if not fitting:
        return {}
    prefix, parts = min(fitting, key=lambda f: names.is_loose(f"{f[0]}.0.{f[1][0]}.weight"))
    rows = info.shape[2 if transposed else 1] // len(parts)
    return {
        f"{prefix}.{number}.{part}.weight": _Piece(
            key, number, slice(place * rows, (place + 1) * rows), transposed
        )
        for number in range(info.shape[0])
        for place, part in enumerate(parts)
    }


_NUMBERED = dict([experts.GATE, experts.UP, experts.DOWN])


class Stacked(_View):
    """Stacks of the experts' matrices that transformers' loader would not stack itself."""

    def __init__(self, base: TensorSource, names: Names) -> None:
        super().__init__(base)
        self._stacks: dict[str, tuple[list[list[str]], bool]] = {}
        infos = dict(base.infos)
        for path in dict.fromkeys(names.paths[key] for key in sorted(names.loose)):
            shape = tuple(names.skeleton.tensors[path].shape)
            transposed = experts.stack_is_transposed(names.skeleton, path)
            # Incomplete experts are left unstacked, so that the plan reports them.
            if matrices := _by_expert(
                names, path, base, shape[0], shape[1:][:: -1 if transposed else 1]
            ):
                key = saved_key(names.skeleton.module, path)
                infos[key] = replace(infos[matrices[0][0]], shape=shape)
                self._stacks[key] = (matrices, transposed)
                for part in names.keys[path]:
                    del infos[part]
        self.infos = infos

    def read(self, key: str) -> Tensor:
        if key not in self._stacks:
            return self.base.read(key)
        first = self._expert(key, 0)
        stack = first.new_empty(self.infos[key].shape)
        for number in range(len(stack)):
            stack[number] = self._expert(key, number) if number else first
        return stack

    def read_slice(self, key: str, index: int) -> Tensor | None:
        return self._expert(key, index) if key in self._stacks else self.base.read_slice(key, index)

    def spans(self, key: str) -> list[Span]:
        if key not in self._stacks:
            return self.base.spans(key)
        return [span for n in range(self.infos[key].shape[0]) for span in self.slice_spans(key, n)]

    def slice_spans(self, key: str, index: int) -> list[Span]:
        if key not in self._stacks:
            return self.base.slice_spans(key, index)
        return [span for part in self._stacks[key][0][index] for span in self.base.spans(part)]

    def _expert(self, key: str, number: int) -> Tensor:
        matrices, transposed = self._stacks[key]
        matrix = torch.cat([self.base.read(part) for part in matrices[number]])
        return matrix.T if transposed else matrix


def _by_expert(
    names: Names, path: str, tensors: TensorSource, count: int, shape: tuple[int, ...]
) -> list[list[str]]:
    """Each expert's keys, gate before up. Nothing unless they make `count` such matrices."""
    found: dict[int, list[str]] = {}
    for key in names.keys[path]:
        found.setdefault((names.expert_of(key) or (-1, ""))[0], []).append(key)
    whole = found.keys() == set(range(count)) and all(
        tensors.infos[key].shape == (shape[0] / len(keys), shape[1])
        for keys in found.values()
        for key in keys
    )
    return [found[number] for number in range(count)] if whole else []


def unsplit(tensors: TensorSource) -> TensorSource:
    """The source as transformers' loader takes it."""
    return tensors.base if isinstance(tensors, Unstacked) else tensors
