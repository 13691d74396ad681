"""The content of a model's side files, for formats that embed it."""

import json
import tempfile
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from bitkiln.formats.reading.source import Model, SideFiles
from bitkiln.inputs.text.windows import load_tokenizer
from bitkiln.model.config import without_redirects
from bitkiln.records.errors import BitkilnError
from bitkiln.source.licence import merged_card
from bitkiln.source.repos import Repos
from bitkiln.source.side_files import is_setting, side_files, write_side_files
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.find import open_weights
from bitkiln.storage.text_files import decode_text, has_tokenizer, parse_json, write_json

_MODULES = "modules.json"


class RepoSideFiles(SideFiles):
    """Reads the files as an output would have them, with an adapter's in place of the base's."""

    def __init__(self, repos: Repos, source: Callable[[], Model], pickles: bool = False) -> None:
        self._repos, self._source, self._pickles = repos, source, pickles
        self.derived = repos.derived

    @cached_property
    def _files(self) -> dict[str, bytes]:
        return self._read(set(filter(is_setting, side_files(self._repos, self._source()).names)))

    def _read(self, only: Container[str]) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            names = write_side_files(self._repos, self._source(), Path(folder), only)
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
        with self._folder() as folder:
            return load_tokenizer(folder, self._source().skeleton)

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoFeatureExtractor, AutoProcessor

        source = self._source()
        # AutoProcessor would want a tokenizer, which a classifier of sounds does not have.
        auto = (
            AutoFeatureExtractor if source.task and source.task.reads == "audio" else AutoProcessor
        )
        with self._folder() as folder:
            # Old repos leave the processor's class to the model's type.
            write_json(folder / "config.json", without_redirects(source.config))
            try:
                return auto.from_pretrained(
                    folder, trust_remote_code=source.skeleton.remote, local_files_only=True
                )
            except Exception as error:
                cause = " ".join(str(error).replace(str(folder), "the model").split())[:200]
                raise BitkilnError(
                    f"The model's processor cannot be loaded ({cause}). Install what it needs, or "
                    "restore its files."
                ) from None

    @cached_property
    def modules(self) -> list[tuple[str, str]]:
        listed = any(name.endswith(_MODULES) for repo in self._repos.all for name in repo.files)
        listed |= any(key.endswith(".pooling_type") for key in self._source().checkpoint.metadata)
        if not listed or not (data := self._read([_MODULES]).get(_MODULES)):
            return []
        # `side_files` has already validated it.
        return [
            (
                str(module.get("type")).rpartition(".")[2],
                f"{module['path'].removeprefix('./').strip('/')}/".lstrip("/"),
            )
            for module in json.loads(decode_text(data, _MODULES))
        ]

    def weights(self, folder: str) -> dict[str, Tensor]:
        names = [f"{folder}model.safetensors", f"{folder}pytorch_model.bin"]
        with tempfile.TemporaryDirectory() as place:
            if not write_side_files(self._repos, self._source(), Path(place), names):
                raise BitkilnError(f"The module in {folder} has no weights. Restore them.")
            tensors = open_weights(FolderRepo(Path(place, folder)), pickles=self._pickles)
            return {key: tensors.read(key).float().clone() for key in tensors.infos}

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self._files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            yield Path(folder)
