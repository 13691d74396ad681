"""A source opened for work: its dense tensors, with any adapter merged, and what they mean."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from torch import Tensor

from bitkiln.formats.reading.checkpoint import Checkpoint
from bitkiln.model.adapter.adapter import Adapter
from bitkiln.model.adapter.pipelines import Lora
from bitkiln.model.chat_template import ChatTemplate
from bitkiln.model.diffusion import DIFFUSION, DiffusionSkeleton
from bitkiln.model.names import Names, first_misfit
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.stacks import Unstacked, unsplit
from bitkiln.model.tasks import task_of
from bitkiln.records.tasks import Task
from bitkiln.records.tensors import Span
from bitkiln.storage.tensors.source import TensorSource


class SideFiles(ABC):
    """The files other than weights, read on demand. An adapter's take precedence."""

    derived: dict[object, Any]
    """What formats have made of them. A job's parts share it."""

    @abstractmethod
    def fetch(self) -> None:
        """Make all of it readable without the network."""

    @abstractmethod
    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""

    @abstractmethod
    def card(self) -> dict[str, Any]:
        """The metadata that an output inherits, such as the licence."""

    @property
    @abstractmethod
    def tokenizer(self) -> Any: ...

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.json("chat_template.json").get("chat_template"))

    @property
    @abstractmethod
    def processor(self) -> Any:
        """What prepares pictures or audio for the model."""

    @property
    @abstractmethod
    def modules(self) -> list[tuple[str, str]]:
        """The kind and the folder, with its slash, of each sentence-transformers module."""

    @abstractmethod
    def weights(self, folder: str) -> dict[str, Tensor]:
        """The weights of a sentence-transformers module, in fp32."""


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """What a part is made from: a transformers model, or a component of a diffusers pipeline."""

    checkpoint: Checkpoint
    config: dict[str, Any]
    tensors: TensorSource
    skeleton: Skeleton | DiffusionSkeleton
    dtype: str
    adapter: Adapter | None = None
    code: dict[str, bytes] | None = None
    """The repo's Python files, when the model needs them and the user trusts them."""
    notes: tuple[str, ...] = ()
    """Where bitkiln departs from what the source's config says."""
    diffusion: ClassVar[bool] = False

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @abstractmethod
    def first_misfit(self) -> str | None:
        """How the tensors differ from those that the config describes."""

    def with_experts(self, *, split: bool) -> Self:
        return self

    @property
    def adapter_spans(self) -> list[Span]:
        """In the adapter's repo."""
        return self.adapter.spans() if self.adapter else []


@dataclass(frozen=True, kw_only=True)
class Model(Source):
    """One that transformers builds, and that bitkiln can run."""

    skeleton: Skeleton
    names: Names
    beside: SideFiles
    split: bool = False
    """Whether each expert's matrices are tensors of their own, however the files hold them."""
    reads_weights: bool = True
    """If not, ties are judged by the tensors' first bytes."""

    def with_experts(self, *, split: bool) -> Self:
        return self if split == self.split else self._resplit

    @cached_property
    def _resplit(self) -> Self:
        tensors = unsplit(self.tensors)
        if not self.split and (apart := Unstacked(tensors, self.names)).differs:
            tensors = apart
        names = self.names if tensors is self.tensors else Names(self.skeleton, tensors.infos)
        return replace(self, tensors=tensors, names=names, split=not self.split)

    @property
    def kind(self) -> str:
        return self.skeleton.kind

    @cached_property
    def task(self) -> Task | None:
        return task_of(self.skeleton, [kind for kind, _ in self.beside.modules])

    def first_misfit(self) -> str | None:
        return first_misfit(self.names, self.tensors.infos)

    def look_alike(self, first: str, second: str) -> bool:
        """Whether two tensors are equal. Those that must be decoded or merged count as equal."""
        tensors, known = self.tensors, self.beside.derived
        samples = {tensors.sample(first), tensors.sample(second)}
        if tensors.infos[first] != tensors.infos[second] or None in samples:
            return tensors.infos[first] == tensors.infos[second]
        if len(samples) > 1 or not self.reads_weights:
            return len(samples) == 1
        if (pair := frozenset((first, second))) not in known:
            known[pair] = tensors.equal(first, second)
        return bool(known[pair])


@dataclass(frozen=True, kw_only=True)
class Component(Source):
    """One model of a diffusers pipeline."""

    skeleton: DiffusionSkeleton
    diffusion: ClassVar[bool] = True

    @property
    def kind(self) -> str:
        return DIFFUSION

    def first_misfit(self) -> str | None:
        return self.skeleton.first_misfit(self.tensors.infos)


@dataclass(frozen=True, kw_only=True)
class Whole(Source):
    """A diffusers pipeline. Keys start with a part's name. The skeleton is the first denoiser's."""

    skeleton: DiffusionSkeleton
    root: str
    """Its folder in the repo with a slash, or nothing."""
    index: dict[str, Any]
    """model_index.json."""
    parts: Mapping[str, Checkpoint]
    """Each component with weights, the denoisers first."""
    models: Mapping[str, Source]
    """Those that bitkiln can build: the denoisers and the text encoders."""
    large: tuple[str, ...]
    """Those that are worth quantizing."""
    lora: Lora | None = None
    diffusion: ClassVar[bool] = True

    @property
    def kind(self) -> str:
        return DIFFUSION

    @property
    def denoisers(self) -> dict[str, Component]:
        return {name: own for name, own in self.models.items() if isinstance(own, Component)}

    @property
    def adapter_spans(self) -> list[Span]:
        return self.lora.spans() if self.lora else []

    def first_misfit(self) -> str | None:
        found = ((name, model.first_misfit()) for name, model in self.models.items())
        return next((f"in {name}, {misfit}" for name, misfit in found if misfit), None)
