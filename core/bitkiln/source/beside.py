"""A model's side files, for formats that take their content in."""

import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitkiln.formats.reading.source import Beside, Source
from bitkiln.records.errors import BitkilnError
from bitkiln.source.licence import merged_card
from bitkiln.source.side_files import is_setting, side_files, write_side_files
from bitkiln.storage.text_files import has_tokenizer, parse_json
from bitkiln.text.windows import load_tokenizer

if TYPE_CHECKING:
    from bitkiln.source.open import Repos


class SideContent(Beside):
    """They are read as an output would have them."""

    def __init__(self, repos: "Repos", source: Callable[[], Source]) -> None:
        self._repos, self._source = repos, source

    @cached_property
    def _files(self) -> dict[str, bytes]:
        source = self._source()
        only = set(filter(is_setting, side_files(self._repos, source).names))
        with tempfile.TemporaryDirectory() as folder:
            names = write_side_files(self._repos, source, Path(folder), only)
            return {name: Path(folder, name).read_bytes() for name in names}

    def fetch(self) -> None:
        _ = self._files
        self.card()

    def json(self, name: str) -> dict[str, Any]:
        return parse_json(self._files[name], name) if name in self._files else {}

    def card(self) -> dict[str, Any]:
        return merged_card(self._repos)[0].metadata

    @cached_property
    def tokenizer(self) -> Any:
        if not has_tokenizer(self._files):
            name = self._repos.model.name
            raise BitkilnError(f"{name} has no tokenizer. Add its tokenizer files to it.")
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self._files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            return load_tokenizer(Path(folder), self._source().skeleton)
