"""What each type would make of one source, without a whole plan for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from bitkiln.formats.base import Format
from bitkiln.formats.diffusion.pipeline import part_of
from bitkiln.formats.reading.source import Source, Whole
from bitkiln.formats.registry import format_for
from bitkiln.planning.assign.weights import decide
from bitkiln.planning.cost.estimate import Estimator, Size, Work
from bitkiln.planning.cost.speed import speed_of
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import TensorInfo
from bitkiln.records.types import BITSANDBYTES, COMPRESSED, TYPES

# Beyond this, as in a large mixture of experts, a draft of each type would take seconds.
_FEW_TENSORS = 3000


@dataclass(frozen=True)
class Draft:
    format: Format[Any]
    weights: tuple[Weight, ...]

    @property
    def name(self) -> str:
        return self.format.recipe.type

    @property
    def output_bytes(self) -> int:
        return sum(weight.output_bytes for weight in self.weights)

    @property
    def dense_bytes(self) -> int:
        stored = (weight for weight in self.weights if weight.output_bytes)
        return sum(TensorInfo(weight.shape, weight.dtype).nbytes for weight in stored)

    @property
    def largest_part_bytes(self) -> int:
        """Of a pipeline. Any other model is one part."""
        sizes = Counter[str]()
        for weight in self.weights:
            sizes[part_of(weight) * isinstance(self.format.source, Whole)] += weight.output_bytes
        return max(sizes.values())

    def seconds(self, plan: Plan, estimate: Estimator) -> float:
        """What `plan` would take with this type in place of its own."""
        size, work = (
            Size.of(self.weights, self.format),
            (plan.measures_text, 0, 0, plan.measures_task),
        )
        cpu, cuda = (estimate(Work(size, speed_of(device), *work)) for device in ("cpu", "cuda"))
        stages = plan.stages()
        own = replace(plan, cpu=cpu, cuda=cuda, others=()).stages()
        calibrates = "calibrate" in stages and TYPES[self.name].calibrates
        return (
            stages["fetch"]
            + stages["publish"] * self.output_bytes / max(plan.output_bytes, 1)
            + own["quantize"]
            + own.get("calibrate", 0) * calibrates
            + own.get("measure", 0)
        )


class Candidates:
    """`refusals` says why a type gave no draft."""

    def __init__(self, source: Source, recipe: Recipe, gpus: int | None = None) -> None:
        """Each layer must split over the `gpus`."""
        self._source, self._gpus = source, gpus
        self._recipe = replace(recipe, calibration=None)
        self._drafts: dict[str, Draft] = {}
        self.refusals: dict[str, BitkilnError] = {}

    def draft(self, name: str) -> Draft | None:
        """None if the model or the other options rule the type out."""
        if name not in self._drafts and name not in self.refusals:
            try:
                recipe = replace(self._recipe, type=name, size=None).checked()
                format = format_for(recipe, self._source)
                weights = decide(format)
                if self._gpus and (group := format.group_for(self._gpus, weights)):
                    format = format_for(replace(recipe, group_size=group), self._source)
                    weights = decide(format)
                self._drafts[name] = Draft(format, weights)
            except Interrupted:
                raise
            except BitkilnError as error:
                self.refusals[name] = error
        return self._drafts.get(name)


def able_types(source: Source, names: Sequence[str]) -> tuple[str, ...]:
    """The types that take this model's layers. Some formats are judged by family alone."""
    plain = Candidates(source, Recipe())
    small = len(source.tensors.infos) <= _FEW_TENSORS

    def able(name: str) -> bool:
        format = TYPES[name].format
        if format == BITSANDBYTES:
            return bool(plain.draft("int8"))
        return not (format == COMPRESSED and small) or bool(plain.draft(name))

    return tuple(filter(able, names))
