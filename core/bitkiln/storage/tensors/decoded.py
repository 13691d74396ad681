"""Tensors that take CPU time to read, decoded ahead into plain files."""

from collections.abc import Mapping
from pathlib import Path

import torch

from bitkiln.records.tensors import Span
from bitkiln.storage.durable import read_record, stamp, write_record
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.safetensors import Safetensors, read_header, write_tensors
from bitkiln.storage.tensors.source import TensorSource

_STAMPS = "stamps.json"


class Decoded(TensorSource):
    """Reads a tensor from an unchanged file in `folder` if there is one, else from `tensors`."""

    def __init__(self, tensors: TensorSource, folder: Path) -> None:
        self.infos = tensors.infos
        self._tensors, self._folder = tensors, folder
        self._stamps = read_record(folder / _STAMPS) or {}
        self._files: dict[str, tuple[str, Safetensors]] = {}
        repo = FolderRepo(folder) if self._stamps else None
        for file in filter(self._is_sound, self._stamps):
            assert repo
            opened = Safetensors(repo, read_header(repo, file))
            self._files |= dict.fromkeys(opened.infos, (file, opened))

    def read(self, key: str) -> torch.Tensor:
        if (found := self._files.get(key)) and self._is_sound(found[0]):
            return found[1].read(key)
        return self._tensors.read(key)

    def spans(self, key: str) -> list[Span]:
        return self._tensors.spans(key)

    def _is_sound(self, file: str) -> bool:
        return stamp(self._folder / file) == tuple(self._stamps[file])


def add_decoded(folder: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    stamps = read_record(folder / _STAMPS) or {}
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(path := folder / f"{len(stamps)}.safetensors", tensors)
    write_record(folder / _STAMPS, {**stamps, path.name: stamp(path)})
