"""What the pipeline needs to know of a tensor type, and of an output format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from bitkiln.formats.reading.source import Component, Model, Whole
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan, Role, Shard, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.report import Calibration
from bitkiln.records.tensors import TensorInfo
from bitkiln.records.types import TYPES
from bitkiln.runtimes import RUNTIMES, Runnable
from bitkiln.storage.tensors.source import Chunked

S = TypeVar("S", Model, Component, Whole)
AS_ASKED = "kept as asked"
Add = Callable[[Weight, Mapping[str, Chunked]], None]
Peak = Callable[[str], float]
"""Reads the source's tensor of a key, and gives its largest magnitude."""


class Codec(ABC):
    """One tensor type. Its tensors are named by suffixes that replace `weight` in a key."""

    name: str
    group: int = 0
    """How many weights share a scale. Zero is a whole row."""
    block: int = 0
    """If not zero, runs of this many weights are encoded independently, so tensors can stream."""
    casts: bool = True
    """Whether weights take the output's dtype before they are rounded."""
    in_runs: bool = False
    """Whether it rounds several weights together, by a search that is far slower."""
    effort: float = 1
    """The time of `nearest`, relative to rounding without a search."""

    def misfit(self, rows: int, columns: int) -> str | None:
        """Why a matrix of this shape cannot take the type."""
        size = self.block or self.group
        return f"its width is no multiple of {size}" if size and columns % size else None

    @abstractmethod
    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        """The tensors that one matrix becomes."""

    @abstractmethod
    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        """The grid for these values. `peak` finds the largest magnitude in their bundle."""

    @abstractmethod
    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        """The tensors that `shapes` lists, by suffix."""

    def nearest_packed(self, values: Tensor) -> dict[str, Tensor] | None:
        """A faster route to `pack(grid.nearest(values))`, if the codec has one."""
        return None


class ChunkedCodec(Codec):
    """A codec with no `block` that can still round a matrix to nearest in chunks."""

    @abstractmethod
    def round_chunk(self, groups: Tensor) -> tuple[Tensor, ...]:
        """Round some groups, for `join`."""

    @abstractmethod
    def join(
        self, chunks: Sequence[tuple[Tensor, ...]], rows: int, columns: int
    ) -> dict[str, Chunked]:
        """The tensors that `shapes` lists, from all the rounded chunks."""


class Format(ABC, Generic[S]):
    """One container. It assigns codecs, names and writes the tensors, and checks the files."""

    source_type: type[S]
    library: str
    """The card's `library_name`."""
    roles: tuple[Role, ...] = ("linear", "expert")
    """The roles of the weights that it quantizes."""
    sharded = True
    standalone = False
    """Whether its weight file holds the config and the tokenizer too."""
    snippet_language = "python"
    calibration: Calibration | None = None
    planned: Sequence[Weight] = ()
    """All weights of the part. It and `calibration` are set before anything is written."""
    more_text = False
    """Whether a large model is calibrated on as much text as a small one."""
    always_measures = False
    """Whether to measure unless told not to, however long it takes."""

    def __init__(self, recipe: Recipe, source: S) -> None:
        self.recipe = recipe
        self.source: S = source

    @classmethod
    def obstacle(cls, source: S) -> str | None:
        """Why the format cannot hold this source, as a sentence with no full stop."""
        return None

    @property
    def loads_in(self) -> str:
        return TYPES[self.recipe.type].loads_in

    def obstacle_in(self, runtime: str) -> str | None:
        """Why a runtime that takes the type would not load this output, as a clause."""
        return None

    def caution_in(self, runtime: str) -> str | None:
        """How a runtime that loads this output would fall short of the source, in sentences."""
        return None

    def recipe_for(self, runtime: str | None) -> Recipe:
        """Without what this runtime cannot load, where the rest works alone."""
        return self.recipe

    @property
    def shares_output(self) -> bool:
        """Whether its types of one source lie in one repo or folder."""
        return self.standalone

    @property
    def keeps_tower(self) -> bool:
        """Whether the output of a model that takes pictures does too."""
        return True

    @property
    def slides(self) -> bool:
        """Whether the runtimes of this format apply the model's sliding window."""
        return True

    def group_for(self, gpus: int, weights: Sequence[Weight]) -> int | None:
        """The group size with which that many GPUs can share each layer. Refuses if none can."""
        return self.recipe.group_size

    @property
    def rounds(self) -> bool:
        """Whether the type quantizes anything."""
        return self.recipe.type != "none"

    @property
    def rounds_again(self) -> bool:
        """Whether it rounds weights that the source holds quantized, which compounds the loss."""
        return self.rounds and self.source.checkpoint.rounded

    def side_files(self, names: Collection[str]) -> tuple[set[str], dict[str, str]]:
        """Of these side files, those that would stop its runtime, and the texts that it lacks."""
        return set(), {}

    def wants(self, side_file: str) -> bool:
        return True

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        """What the user should know before choosing this."""
        return []

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        """The codecs that a weight may take, the best first."""
        return ()

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        """Give each weight to quantize a codec or a reason to stay dense, or refuse the model."""
        return [first_fit(w, self.codecs(w)) if w.action == "quantize" else w for w in weights]

    def codec(self, weight: Weight) -> Codec:
        named = (weight.codec, weight.group)
        return next(codec for codec in self.codecs(weight) if (codec.name, codec.group) == named)

    def mix_codecs(self, weight: Weight) -> Sequence[Codec]:
        """The codecs that a size budget may choose among for a quantized weight."""
        return [self.codec(weight)]

    def mix_unit(self, weight: Weight) -> str:
        """A name that is equal for weights that must share their codec."""
        return weight.bundle or weight.key

    def left_dense(self, weight: Weight) -> Weight | None:
        """The weight if a size budget leaves it dense. None if it must be quantized."""
        return kept(weight, "the size has room for it")

    def file_bytes(self, weight: Weight) -> int:
        """An upper bound on the bytes that a weight adds. Only types that `mixes` need it."""
        raise NotImplementedError

    def header_bytes(self, weights: Sequence[Weight]) -> int:
        """An upper bound on header bytes. Only types that `mixes` need it."""
        raise NotImplementedError

    def column_order(self, weight: Weight) -> Tensor | None:
        """The file's order of the inputs, if it differs. Weights are rounded in that order."""
        return None

    def file_entry(self, weight: Weight) -> tuple[str, int | None]:
        """The name of the weight's tensor in a file, and its place there if that is a stack."""
        return weight.key, None

    def revised(self, weight: Weight, peak: Peak) -> Weight:
        """The weight with another type, if the planned one cannot hold its values."""
        return weight

    def outputs(self, weight: Weight, tensors: Mapping[str, Chunked]) -> Mapping[str, Chunked]:
        """A weight's tensors as the file holds them: renamed, rearranged or left out.

        Plans call it with no chunks, so it must read them lazily.
        """
        return tensors

    def layout(self, weight: Weight, codec: Codec | None = None) -> dict[str, TensorInfo]:
        """The names and shapes of `outputs`, in the weight's own codec unless one is given."""
        return {name: tensor.info for name, tensor in self._planned(weight, codec).items()}

    def file_layout(self, weights: Sequence[Weight]) -> dict[str, TensorInfo]:
        """The names and shapes of a file's tensors. Tensors with slots share one stack."""
        return {name: t.stacked for w in weights for name, t in self._planned(w, None).items()}

    def _planned(self, weight: Weight, codec: Codec | None) -> Mapping[str, Chunked]:
        infos = {weight.key: TensorInfo(weight.shape, weight.dtype)}
        if codec := codec or (self.codec(weight) if weight.codec else None):
            infos = {stored_key(weight.key, s): i for s, i in codec.shapes(*weight.matrix).items()}
        return self.outputs(weight, {key: Chunked(info) for key, info in infos.items()})

    @abstractmethod
    def shards(self, groups: Sequence[Sequence[Weight]]) -> tuple[Shard, ...]:
        """The weight files, usually one for each group."""

    @abstractmethod
    def writer(self, path: Path, weights: Sequence[Weight]) -> AbstractContextManager[Add]:
        """Takes each weight's `outputs` in turn. The file appears only if the block succeeds."""

    @abstractmethod
    def read_back(self, path: Path) -> dict[str, TensorInfo]:
        """The header of a written file."""

    @abstractmethod
    def config(self, plan: Plan) -> dict[str, Any]:
        """The output's config.json."""

    def configs(self, plan: Plan) -> dict[str, dict[str, Any]]:
        """The JSON files that describe the weights, by name."""
        return {} if self.standalone else {"config.json": self.config(plan)}

    def config_names(self, plan: Plan) -> tuple[str, ...]:
        return () if self.standalone else ("config.json",)

    def index_file(self, shards: Sequence[Shard]) -> str | None:
        """The file that says which shard holds each tensor."""
        return None

    @abstractmethod
    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        """Refuse what a loader would misread, or return notes for the card."""

    @abstractmethod
    def snippet(self, plan: Plan, location: str) -> str:
        """Code that loads the output from `location`, its Hub id or folder."""

    def runnable(self, plan: Plan, location: str) -> Runnable:
        """What a runtime's command has to name."""
        return Runnable(location=location, serving=plan.serving)

    def run_lines(self, plan: Plan, location: str) -> dict[str, str]:
        """The command of each runtime that loads the output and has one."""
        model, format = self.runnable(plan, location), TYPES[self.recipe.type].format
        return {
            name: line
            for name, own in RUNTIMES.items()
            if format in own.formats and own.diffusion == self.source.diffusion
            if not self.obstacle_in(name) and own.loads(model) and (line := own.run_line(model))
        }

    def run_files(self, models: Sequence[Runnable]) -> dict[str, str]:
        """What runtimes read beside these types' weights, by name."""
        return {}

    def companions(self) -> Sequence[Recipe]:
        """Further parts that an output of this format needs beside it, such as a projector."""
        return ()


def first_fit(weight: Weight, codecs: Sequence[Codec]) -> Weight:
    reason: str | None = "the type is none"
    for codec in codecs:
        if (reason := codec.misfit(*weight.matrix)) is None:
            return changed(weight, codec=codec.name, group=codec.group)
    return kept(weight, reason or "")


def kept(weight: Weight, reason: str) -> Weight:
    return changed(weight, action="keep", reason=reason, group=0, codec="")


def changed(weight: Weight, **fields: object) -> Weight:
    """A fast `dataclasses.replace`, which would take seconds for 50,000 experts' weights."""
    copy = object.__new__(Weight)
    vars(copy).update(vars(weight), **fields)
    return copy


def joined(tensor: Chunked) -> Tensor:
    whole = torch.empty(tensor.info.numel, dtype=TORCH_DTYPES[tensor.info.dtype], device="cpu")
    filled = 0
    for chunk in tensor.chunks:
        if chunk.numel() == len(whole):
            return chunk.cpu().contiguous()
        whole[filled : (filled := filled + chunk.numel())] = chunk.reshape(-1)
    return whole


def stored_key(key: str, suffix: str) -> str:
    return key.removesuffix("weight") + suffix


def expect(key: str, found: TensorInfo | None, wanted: TensorInfo) -> None:
    if found is None:
        raise failed(f"{key} is missing")
    if found != wanted:
        raise failed(
            f"{key} is {found.dtype} {list(found.shape)}, and a loader expects "
            f"{wanted.dtype} {list(wanted.shape)}"
        )


def failed(problem: str) -> BitkilnError:
    return BitkilnError(
        f"The output failed its check, so it was not published: {problem}. "
        "This is a fault in bitkiln; please report it with the model's name."
    )
