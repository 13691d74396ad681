"""Named tensors that are read one at a time: files, or a view of another source."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import torch

from bitkiln.records.tensors import Span, TensorInfo


class TensorSource(ABC):
    """`infos` costs no weight bytes. Reads give fresh CPU tensors and are safe from threads."""

    infos: Mapping[str, TensorInfo]

    @abstractmethod
    def read(self, key: str) -> torch.Tensor:
        """The tensor, in the shape of its info. Its dtype is the info's or a wider one."""

    @abstractmethod
    def spans(self, key: str) -> list[Span]:
        """The bytes of the model's repo that reading `key` touches."""

    def chunks(self, key: str) -> Iterator[torch.Tensor]:
        """The flattened tensor in order, in small pieces where the source can manage that."""
        yield self.read(key).reshape(-1)

    def sample(self, key: str) -> bytes | None:
        """A few of the tensor's first bytes, where they can be had cheaply."""
        return None
