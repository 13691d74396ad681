"""PyTorch `.bin` weights, opened with `weights_only` and only on the user's own machine."""

import zipfile
from collections.abc import Callable

import torch

from bitkiln.numerics.dtypes import DTYPE_NAMES
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import Span, TensorInfo
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensor_source import TensorSource
from bitkiln.storage.text_files import refuse_lfs_pointer

Places = dict[str, tuple[str, str]]


class Pickles(TensorSource):
    """A pickle has no header, so opening one takes the whole file."""

    def __init__(self, repo: Repo, files: list[str], clean: Callable[[Places], Places]) -> None:
        self._repo = repo
        self._unmapped: dict[str, dict[str, torch.Tensor]] = {}
        found = {}
        for file in files:
            for key, tensor in self._load(file).items():
                found[file, key] = TensorInfo(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype])
        self._places = clean({key: (file, key) for file, key in found})
        self.infos = {key: found[place] for key, place in self._places.items()}

    def read(self, key: str) -> torch.Tensor:
        # Mapping the file anew for each tensor lets go of the pages that the last one touched.
        file, stored = self._places[key]
        return self._load(file)[stored].detach().clone(memory_format=torch.contiguous_format)

    def spans(self, key: str) -> list[Span]:
        file = self._places[key][0]
        return [Span(file, 0, self._repo.files[file])]

    def _load(self, file: str) -> dict[str, torch.Tensor]:
        if (held := self._unmapped.get(file)) is not None:
            return held
        path = self._repo.local_path(file)
        refuse_lfs_pointer(self._repo.read(file, 0, 64), file)
        mappable = zipfile.is_zipfile(path)
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
        except Exception:
            raise BitkilnError(
                f"{file} is truncated, or holds Python objects besides tensors, which are not "
                "safe to load. Download it again, or save the model as safetensors."
            ) from None
        if not isinstance(state, dict) or not all(
            isinstance(value, torch.Tensor) and value.dtype in DTYPE_NAMES
            for value in state.values()
        ):
            raise BitkilnError(f"{file} is not a plain state dict. Save it with save_pretrained.")
        if not mappable:
            self._unmapped = {file: state}
        return state
