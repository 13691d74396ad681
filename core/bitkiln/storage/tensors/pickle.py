"""PyTorch `.bin` weights, opened with `weights_only` and only on the user's own machine."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from bitkiln.numerics.dtypes import DTYPE_NAMES
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import Span, TensorInfo
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import refuse_lfs_pointer


@dataclass(frozen=True)
class Pickled:
    info: TensorInfo
    file: str
    key: str


class PickleLoader:
    """A pickle has no header, so listing its tensors takes the whole file."""

    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self._unmapped: dict[str, dict[str, torch.Tensor]] = {}

    def entries(self, file: str) -> dict[str, Pickled]:
        return {
            key: Pickled(TensorInfo(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype]), file, key)
            for key, tensor in self.load(file).items()
        }

    def load(self, file: str) -> dict[str, torch.Tensor]:
        if (held := self._unmapped.get(file)) is not None:
            return held
        path = self.repo.local_path(file)
        refuse_lfs_pointer(self.repo.read(file, 0, 64), file)
        mappable = zipfile.is_zipfile(path)
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
        except Exception:
            raise BitkilnError(
                f"{file} is truncated, or holds Python objects besides tensors, which are not "
                "safe to load. Download it again, or save the model as safetensors."
            ) from None
        if not isinstance(state, dict) or not all(
            isinstance(key, str) and _is_plain(value) for key, value in state.items()
        ):
            raise BitkilnError(f"{file} is not a plain state dict. Save it with save_pretrained.")
        if not mappable:
            self._unmapped = {file: state}
        return state


class Pickles(TensorSource):
    def __init__(self, loader: PickleLoader, entries: Mapping[str, Pickled]) -> None:
        self._loader = loader
        self._entries = entries
        self.infos = {key: entry.info for key, entry in entries.items()}

    def read(self, key: str) -> torch.Tensor:
        # Mapping the file anew for each tensor lets go of the pages that the last one touched.
        entry = self._entries[key]
        mapped = self._loader.load(entry.file)[entry.key]
        return mapped.detach().clone(memory_format=torch.contiguous_format)

    def spans(self, key: str) -> list[Span]:
        file = self._entries[key].file
        return [Span(file, 0, self._loader.repo.files[file])]


def _is_plain(value: object) -> bool:
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return dense and getattr(value, "dtype", None) in DTYPE_NAMES
