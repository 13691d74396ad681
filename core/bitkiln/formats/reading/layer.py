"""The stored tensors of one module, as a reader looks at them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from bitkiln.formats.reading.packed import Packed, Unreadable
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.source import TensorSource


@dataclass(frozen=True)
class Layer:
    stored: TensorSource
    name: str

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.stored.infos

    def info(self, part: str) -> TensorInfo:
        self.require(self.has(part), f"has no {part}")
        return self.stored.infos[f"{self.name}.{part}"]

    def shape(self, part: str, rank: int, *dtypes: str) -> tuple[int, ...]:
        """The part's shape. It must have that rank, no empty dimension and one of the dtypes."""
        info = self.info(part)
        self.require(
            len(info.shape) == rank and info.numel > 0 and info.dtype in (dtypes or [info.dtype]),
            f"stores {part} as {info.dtype} {list(info.shape)}, which its format does not",
        )
        return info.shape

    def expect(self, part: str, shape: tuple[int, ...], *dtypes: str) -> None:
        found = self.shape(part, len(shape), *dtypes)
        self.require(found == shape, f"has a {part} of {list(found)} in place of {list(shape)}")

    def read(self, part: str) -> torch.Tensor:
        return self.stored.read(f"{self.name}.{part}")

    def read_slice(self, part: str, index: int) -> torch.Tensor:
        found = self.stored.read_slice(f"{self.name}.{part}", index)
        return self.read(part)[index] if found is None else found

    def keys(self, *parts: str) -> tuple[str, ...]:
        """The full keys of those parts that are there."""
        return tuple(f"{self.name}.{part}" for part in parts if self.has(part))

    def require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise Unreadable(f"{self.name} {fault}")

    def weight(
        self,
        shape: tuple[int, ...],
        parts: tuple[str, ...],
        scheme: str,
        decode: Callable[[], torch.Tensor],
        padding: int = 0,
    ) -> Packed:
        return Packed(f"{self.name}.weight", shape, self.keys(*parts), scheme, decode, padding)


def layers_with(stored: TensorSource, part: str) -> Iterator[Layer]:
    for key in stored.infos:
        if key.endswith(f".{part}"):
            yield Layer(stored, key.removesuffix(f".{part}"))


def section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A nested object of a config; empty when it is absent or something else."""
    value = config.get(name)
    return value if isinstance(value, dict) else {}


def positive(value: object) -> int:
    """A config's count, or 0 for anything that is not one."""
    return value if type(value) is int and value > 0 else 0
