"""PyTorch `.bin` weights, opened with `weights_only` and only on the user's own machine."""

import struct
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from bitkiln.numerics.dtypes import DTYPE_NAMES
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import GB, MB, limits
from bitkiln.records.tensors import Span, TensorInfo
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import refuse_lfs_pointer

_State = dict[str, torch.Tensor]


@dataclass(frozen=True)
class _Place:
    """The position of a tensor's values in its file."""

    start: int
    dtype: torch.dtype
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Pickled:
    info: TensorInfo
    file: str
    key: str
    place: _Place | None
    """None in a file that can only be loaded whole."""


class PickleLoader:
    """A pickle has no header, so listing its tensors takes the whole file on disk.

    It is unpickled once, for the tensors' places. After that they are read as plain bytes.
    """

    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self._whole: dict[str, _State] = {}

    def entries(self, file: str) -> dict[str, Pickled]:
        refuse_lfs_pointer(self.repo.read(file, 0, 64), file)
        path = self.repo.local_path(file)
        starts = _storage_starts(path, file)
        state = _unpickle(path, file, mapped=True) if starts else {}
        if not (places := _places(state, starts)):
            state = self._load_whole(file)
        return {
            key: Pickled(
                TensorInfo(tuple(t.shape), DTYPE_NAMES[t.dtype]), file, key, places.get(key)
            )
            for key, t in state.items()
        }

    def read(self, entry: Pickled) -> torch.Tensor:
        place, shape = entry.place, entry.info.shape
        if not place:
            tensor = self._load_whole(entry.file)[entry.key].detach()
            return tensor.clone(memory_format=torch.contiguous_format)
        if 0 in shape:
            return torch.empty(shape, dtype=place.dtype, device="cpu")
        count = 1 + sum((size - 1) * step for size, step in zip(shape, place.strides, strict=True))
        raw = torch.empty(count * place.dtype.itemsize, dtype=torch.uint8, device="cpu")
        self.repo.read_into(entry.file, place.start, raw.numpy().data)
        return raw.view(place.dtype).as_strided(shape, place.strides).contiguous()

    def _load_whole(self, file: str) -> _State:
        """Unpickle a whole file. Only the latest one stays in memory."""
        if (state := self._whole.get(file)) is None:
            path = self.repo.local_path(file)
            size = (sum(r.file_size for r in _records(path)) or self.repo.files[file]) / GB
            what = f"{file} is in a format that can only be loaded whole. It takes {size:,.1f} GB"
            limits().check("max_old_pickle_gb", size, what)
            limits().check("max_memory_gb", size, what)
            self._whole = {}
            self._whole = {file: (state := _unpickle(path, file, mapped=False))}
        return state


class Pickles(TensorSource):
    def __init__(self, loader: PickleLoader, entries: Mapping[str, Pickled]) -> None:
        self._loader = loader
        self._entries = entries
        self.infos = {key: entry.info for key, entry in entries.items()}

    def read(self, key: str) -> torch.Tensor:
        return self._loader.read(self._entries[key])

    def spans(self, key: str) -> list[Span]:
        file = self._entries[key].file
        return [Span(file, 0, self._loader.repo.files[file])]


def _is_plain(value: object) -> bool:
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return dense and getattr(value, "dtype", None) in DTYPE_NAMES


def _unpickle(path: Path, file: str, *, mapped: bool) -> _State:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception:
        raise BitkilnError(
            f"{file} is truncated, or holds Python objects besides tensors, which are not "
            "safe to load. Download it again, or save the model as safetensors."
        ) from None
    if not isinstance(state, dict) or not all(
        isinstance(key, str) and _is_plain(value) for key, value in state.items()
    ):
        raise BitkilnError(f"{file} is not a plain state dict. Save it with save_pretrained.")
    return state


def _records(path: Path) -> list[zipfile.ZipInfo]:
    """The archive's entries. Empty for torch's older format, which is no zip archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.infolist()
    except zipfile.BadZipFile:
        return []


def _storage_starts(path: Path, file: str) -> set[int]:
    """Where each storage's bytes begin. Empty unless they can be read in place."""
    starts, plain = set(), True
    with path.open("rb") as stream:
        for record in _records(path):
            name, size = record.filename.partition("/")[2], record.file_size / MB
            if name == "data.pkl":
                limits().check("max_header_mb", size, f"The pickle in {file} takes {size:,.0f} MB")
            # A record's own header ends with the lengths of the two fields before its bytes.
            stream.seek(record.header_offset + 26)
            start = record.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4).ljust(4)))
            stream.seek(start)
            plain &= record.compress_type == zipfile.ZIP_STORED
            plain &= name != "byteorder" or stream.read(3) == sys.byteorder[:3].encode()
            if name.startswith("data/") and size:
                starts.add(start)
    return starts if plain else set()


def _places(mapped: _State, starts: set[int]) -> dict[str, _Place]:
    """Each tensor's file position, from its mapped address. Empty if the two disagree."""
    storages = [tensor.untyped_storage() for tensor in mapped.values()]
    addresses = {storage.data_ptr() for storage in storages if storage.nbytes()}
    shift = min(addresses, default=0) - min(starts, default=0)
    lazy = any(tensor.is_neg() or tensor.is_conj() for tensor in mapped.values())
    if lazy or {address - shift for address in addresses} != starts:
        return {}
    return {key: _Place(t.data_ptr() - shift, t.dtype, t.stride()) for key, t in mapped.items()}
