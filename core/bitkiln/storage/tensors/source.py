"""Named tensors that are read one at a time: files, or a view of another source."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from bitkiln.numerics.dtypes import DTYPE_NAMES
from bitkiln.records.tensors import Span, TensorInfo


class TensorSource(ABC):
    """`infos` needs only headers. Reads give new CPU tensors, and are thread-safe."""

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

    def equal(self, first: str, second: str) -> bool:
        pairs = zip(self.chunks(first), self.chunks(second), strict=False)
        return all(torch.equal(one, other) for one, other in pairs)

    def read_slice(self, key: str, index: int) -> torch.Tensor | None:
        """`read(key)[index]`, without reading the rest where possible."""
        return None

    def slice_spans(self, key: str, index: int) -> list[Span]:
        return self.spans(key)

    def is_edited(self, key: str) -> bool:
        """Whether its values differ from the checkpoint's, as after an adapter's merge."""
        return False

    def sample(self, key: str) -> bytes | None:
        """A few of the tensor's first bytes, if they are cheap to read."""
        return None


@dataclass(frozen=True)
class Chunked:
    """A tensor on its way into a file. Its flat `chunks` may be made as they are written."""

    info: TensorInfo
    chunks: Iterable[torch.Tensor] = ()
    slot: tuple[int, int] | None = None
    """(n, count) if it is the nth of `count` tensors that the file stacks under one name."""

    @property
    def stacked(self) -> TensorInfo:
        """What the file holds under its name."""
        return (
            replace(self.info, shape=(self.slot[1], *self.info.shape)) if self.slot else self.info
        )

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Chunked":
        return cls(TensorInfo(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype]), [tensor])
