"""Several models' tensors as one source."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from bitkiln.records.tensors import Span
from bitkiln.storage.tensors.source import TensorSource


class Prefixed(TensorSource):
    """Each key starts with its model's name and a dot."""

    def __init__(self, parts: Mapping[str, TensorSource]) -> None:
        self._parts = parts
        self.infos = {f"{n}.{key}": info for n in parts for key, info in parts[n].infos.items()}

    def read(self, key: str) -> Tensor:
        name, _, own = key.partition(".")
        return self._parts[name].read(own)

    def spans(self, key: str) -> list[Span]:
        name, _, own = key.partition(".")
        return self._parts[name].spans(own)

    def chunks(self, key: str) -> Iterator[Tensor]:
        name, _, own = key.partition(".")
        return self._parts[name].chunks(own)
