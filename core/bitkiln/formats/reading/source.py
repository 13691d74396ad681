"""A source opened for work: its dense tensors, with any adapter merged, and what they mean."""

from dataclasses import dataclass
from typing import Any

from bitkiln.formats.reading.checkpoint import Checkpoint
from bitkiln.model.adapter.adapter import Adapter
from bitkiln.model.diffusion import DIFFUSION, DiffusionSkeleton
from bitkiln.model.names import Names, first_misfit
from bitkiln.model.skeleton import Skeleton
from bitkiln.storage.tensors.source import TensorSource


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

    @property
    def kind(self) -> str:
        return self.skeleton.kind

    @property
    def dtype(self) -> str:
        return self.skeleton.dtype

    def first_misfit(self) -> str | None:
        return first_misfit(self.names, self.tensors.infos)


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

    def first_misfit(self) -> str | None:
        return self.skeleton.first_misfit(self.tensors.infos)
