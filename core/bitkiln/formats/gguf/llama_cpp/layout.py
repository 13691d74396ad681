"""Where each of a source's tensors goes: into the model's file, its projector's, or nowhere."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from bitkiln.formats.gguf.llama_cpp.arrange import outputs_first
from bitkiln.formats.gguf.llama_cpp.families.base import EMBEDDING, HEAD, Family, Shape, Target
from bitkiln.formats.gguf.llama_cpp.pooling import Pooled, Table
from bitkiln.formats.gguf.llama_cpp.projectors import projector_of
from bitkiln.formats.gguf.llama_cpp.projectors.base import PATCHES, Projector
from bitkiln.formats.reading.source import Model
from bitkiln.records.plan import Weight
from bitkiln.records.recipe import Recipe


class Layout:
    def __init__(self, source: Model, family: Family, pooled: Pooled, recipe: Recipe) -> None:
        self._source, self._family, self._pooled = source, family, pooled
        found = None if recipe.text_only or pooled.task else projector_of(source)
        self.blind_because = found.obstacle() if found else None
        self.projector: Projector | None = None if self.blind_because else found
        keys = () if recipe.skip_drafts or pooled.task else source.tensors.infos.items()
        unused = ((key, info) for key, info in keys if key not in source.names.paths)
        drafts = {key: family.draft_targets(key, info.shape) for key, info in unused}
        self.drafts = {key: targets for key, targets in drafts.items() if targets}

    @property
    def draft_blocks(self) -> int:
        return len({targets[0].name.split(".")[1] for targets in self.drafts.values()})

    def sees_with(self, weight: Weight) -> bool:
        """Whether it is in the projector's file."""
        path = self._source.names.paths.get(weight.key)
        return bool(self.projector and path and not self._family.is_text(path))

    def targets(self, weight: Weight) -> list[Target]:
        if not (path := self._source.names.paths.get(weight.key)):
            return self.drafts.get(weight.key, [])
        if not self._family.is_text(path):
            return self.projector.targets(path, weight.shape) if self.projector else []
        path = f"{weight.module}.weight" if weight.role == "expert" else path
        targets = self._family.targets(path, outputs_first(weight))
        if self._tied and targets and targets[0].name in (HEAD, EMBEDDING):
            serves = (HEAD, EMBEDDING) if self._family.needs_head else (EMBEDDING,)
            return [replace(targets[0], name=name) for name in serves]
        return targets

    def apart(self, weights: Iterable[Weight]) -> tuple[list[Weight], list[Weight]]:
        """Those of the model's file, and those of the projector's."""
        written = [(weight, self.sees_with(weight)) for weight in filter(is_written, weights)]
        return [w for w, sees in written if not sees], [w for w, sees in written if sees]

    def tables_after(self, name: str) -> dict[str, Table]:
        """The tensors that are no parameter, and are written after the one of this name."""
        if name == EMBEDDING:
            return self._tables
        return self.projector.tables() if self.projector and name == PATCHES else {}

    def shapes(self, weights: Iterable[Weight]) -> dict[str, Shape]:
        targets = [t for w in weights if is_written(w) for t in self.targets(w)]
        counts = Counter(target.name for target in targets)
        shapes = {
            t.name: t.shape if t.slot is None else (counts[t.name], *t.shape) for t in targets
        }
        tables = (table for name in shapes for table in self.tables_after(name).items())
        return shapes | {name: shape for name, (shape, _) in tables}

    @cached_property
    def _tables(self) -> dict[str, Table]:
        own = {name: (tuple(t.shape), t.clone) for name, t in self._family.tables().items()}
        return {**own, **self._pooled.tables}

    @cached_property
    def _tied(self) -> bool:
        """Whether one stored tensor is both the embedding and the head."""
        if (origin := self._source.skeleton.ties.get(self._family.head)) is None:
            return False
        keys = self._source.names.keys
        stored = keys.get(origin, []) + keys.get(self._family.head, [])
        return len(stored) == 1 or self._source.look_alike(*stored)


def is_written(weight: Weight) -> bool:
    return weight.action in ("keep", "quantize")
