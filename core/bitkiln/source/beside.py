"""A model's side files, for formats that take their content in."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitkiln.formats.reading.checkpoint import Checkpoint
from bitkiln.formats.reading.source import Beside
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.errors import BitkilnError
from bitkiln.source.card import read_card
from bitkiln.source.side_files import SideFile, is_for_readers, side_files, write_side_file
from bitkiln.storage.text_files import has_tokenizer, parse_json
from bitkiln.text.windows import load_tokenizer

if TYPE_CHECKING:
    from bitkiln.source.open import Repos


class SideFiles(Beside):
    def __init__(self, repos: "Repos", checkpoint: Checkpoint, skeleton: Skeleton) -> None:
        self._repos, self._checkpoint, self._skeleton = repos, checkpoint, skeleton

    @cached_property
    def _files(self) -> dict[str, SideFile | bytes]:
        found = side_files(self._repos, self._checkpoint.prefix)
        wanted = {name: file for name, file in found.items() if not is_for_readers(name)}
        return {**self._checkpoint.side_files(), **wanted}

    def _read(self, name: str) -> bytes:
        file = self._files[name]
        return file if isinstance(file, bytes) else file.repo.read(file.file)

    def fetch(self) -> None:
        for name in self._files:
            self._read(name)
        self.card()

    def json(self, name: str) -> dict[str, Any]:
        return parse_json(self._read(name), name) if name in self._files else {}

    def card(self) -> dict[str, Any]:
        return read_card(self._repos.model).metadata

    @cached_property
    def tokenizer(self) -> Any:
        if not has_tokenizer(self._files):
            name = self._checkpoint.repo.name
            raise BitkilnError(f"{name} has no tokenizer. Add its tokenizer files to it.")
        with tempfile.TemporaryDirectory() as folder:
            for name in self._files:
                write_side_file(Path(folder), name, self._read(name))
            return load_tokenizer(Path(folder), self._skeleton)
