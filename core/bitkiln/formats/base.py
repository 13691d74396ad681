"""What the pipeline needs to know of an output format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from bitkiln.model.skeleton import Skeleton
from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.records.plan import Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import TensorInfo

Quantization = Mapping[str, Any]


class Format(ABC):
    """Tensor names here are suffixes: they take the place of `weight` in a layer's key."""

    def __init__(self, recipe: Recipe, dtype: str) -> None:
        self.recipe = recipe
        self.dtype = dtype

    @abstractmethod
    def assign(self, weights: Sequence[Weight], skeleton: Skeleton) -> list[Weight]:
        """Give each weight its group size or a reason to stay dense, or refuse the model."""

    @abstractmethod
    def layout(self, rows: int, columns: int, group: int) -> dict[str, TensorInfo]:
        """The tensors that one quantized layer becomes."""

    @abstractmethod
    def grid(self, weight: Weight, values: Tensor, peak: Callable[[], float]) -> Grid:
        """The grid for these values. `peak` finds the largest magnitude in the weight's bundle."""

    @abstractmethod
    def pack(self, weight: Weight, rounded: Rounded) -> dict[str, Tensor]:
        """The tensors of `layout`."""

    @abstractmethod
    def config(self, weights: Sequence[Weight], skeleton: Skeleton) -> dict[str, Any]:
        """The `quantization_config` of the output."""

    @classmethod
    @abstractmethod
    def described_by(cls, quantization: Quantization, dtype: str) -> Self:
        """The format that a loader would take a written config to mean."""

    @abstractmethod
    def loaded_group(
        self, quantization: Quantization, skeleton: Skeleton, module: str, columns: int
    ) -> int | None:
        """The group size that a loader expects of this layer, or None if it expects it dense."""

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        """What the user should know before choosing this."""
        return []


def kept(weight: Weight, reason: str) -> Weight:
    return replace(weight, action="keep", reason=reason, group=0)


def stored_key(key: str, suffix: str) -> str:
    return key.removesuffix("weight") + suffix
