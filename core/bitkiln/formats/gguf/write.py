"""What the formats that are stored as one GGUF file share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from bitkiln.formats.base import Add, Format, S
from bitkiln.records.plan import Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.gguf.read import read_file
from bitkiln.storage.tensors.gguf.write import write_gguf
from bitkiln.storage.tensors.source import Chunked


class GgufFile(Format[S]):
    sharded = False

    @property
    def label(self) -> str:
        """The type as ggml spells it."""
        return self.recipe.type.upper()

    @property
    @abstractmethod
    def architecture(self) -> str: ...

    @contextmanager
    def writer(self, path: Path, weights: Sequence[Weight]) -> Iterator[Add]:
        shapes = {weight.key: weight.shape for weight in weights}
        with write_gguf(path, self.architecture, self.label, shapes) as file:

            def add(weight: Weight, tensors: Mapping[str, Chunked]) -> None:
                for name, tensor in tensors.items():
                    file.add(name, kind_of(weight), tensor.chunks)

            yield add

    def read_back(self, path: Path) -> dict[str, TensorInfo]:
        return dict(read_file(FolderRepo(path.parent), path.name).infos)


def widened_note(keys: Sequence[str], how: str) -> list[str]:
    if not keys:
        return []
    more = f" and {len(keys) - 1} more" if keys[1:] else ""
    return [f"Stored {how}: {keys[0]}{more}."]


def kind_of(weight: Weight) -> str:
    return weight.codec or weight.dtype
