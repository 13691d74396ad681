"""A source opened for work: its dense tensors, with any adapter merged, and what they mean."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from bitkiln.formats.reading.checkpoint import Checkpoint
from bitkiln.model.adapter.adapter import Adapter
from bitkiln.model.diffusion import DIFFUSION, DiffusionSkeleton
from bitkiln.model.names import Names, first_misfit
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.stacks import Unstacked, unsplit
from bitkiln.model.tasks import task_of
from bitkiln.records.tasks import Task
from bitkiln.storage.tensors.source import TensorSource


class SideFiles(ABC):
    """The files other than weights, read on demand. An adapter's take precedence."""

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


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    adapter: Adapter | None
    config: dict[str, Any]
    code: dict[str, bytes] | None
    """The repo's Python files, when the model needs them and the user trusts them."""
    tensors: TensorSource
    skeleton: Skeleton
    names: Names
    beside: SideFiles
    notes: tuple[str, ...] = ()
    """Where bitkiln departs from what the source's config says."""
    split: bool = False
    """Whether each expert's matrices are tensors of their own, however the files hold them."""

    def with_experts(self, *, split: bool) -> "Source":
        if split == self.split:
            return self
        tensors = unsplit(self.tensors)
        if split and (apart := Unstacked(tensors, self.names)).differs:
            tensors = apart
        names = self.names if tensors is self.tensors else Names(self.skeleton, tensors.infos)
        return replace(self, tensors=tensors, names=names, split=split)

    @property
    def kind(self) -> str:
        return self.skeleton.kind

    @cached_property
    def task(self) -> Task | None:
        return task_of(self.skeleton, [kind for kind, _ in self.beside.modules])

    @property
    def dtype(self) -> str:
        return self.skeleton.dtype

    def first_misfit(self) -> str | None:
        return first_misfit(self.names, self.tensors.infos)

    def look_alike(self, first: str, second: str) -> bool:
        """Whether two tensors are equal, as far as headers and first bytes tell."""
        samples = {self.tensors.sample(first), self.tensors.sample(second)}
        same = self.tensors.infos[first] == self.tensors.infos[second]
        return same and (None in samples or len(samples) == 1)


@dataclass(frozen=True)
class Component:
    """One model of a diffusers pipeline."""

    checkpoint: Checkpoint
    config: dict[str, Any]
    tensors: TensorSource
    skeleton: DiffusionSkeleton
    dtype: str
    kind: str = DIFFUSION
    adapter: None = None
    code: None = None
    notes: tuple[str, ...] = ()

    def first_misfit(self) -> str | None:
        return self.skeleton.first_misfit(self.tensors.infos)
