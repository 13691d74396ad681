"""The files of a local folder that belong to its model. Any other may be private."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from posixpath import basename, dirname, join, normpath
from typing import Any

from bitkiln.records.limits import MB
from bitkiln.storage import file_kinds as kinds
from bitkiln.storage.local_paths import is_training_key
from bitkiln.storage.repo import Repo

# Subfolders that stock processors and models open by name.
_PARTS = re.compile(
    r"(qformer|char|bpe|wp|protein|question_encoder|generator|decoder|speech|audio)_tokenizer"
    r"|tokenizer|(vision|speech)-lora"
)
_IN_FIXED_PLACES = re.compile(
    r"additional_chat_templates/[^/]+\.jinja|custom_generate/(generate\.py|requirements\.txt)"
    r"|language_model/(attrs\.json|unigrams\.txt|[^/]+\.(arpa|bin|binary))"
)
_IN_A_PART = re.compile(
    r"(adapter_|router_|cnn_|lstm_|wordembedding_|whitespacetokenizer_|phrasetokenizer_)?config\.json"
    r"|model\.safetensors\.index\.json"
)
_CLASS_KEYS = ("auto_map", "impl", "type")
_LISTS_FILES = re.compile(r".*config\.json|modules\.json|speaker_embeddings_path\.json")


class NeededFiles:
    """What a loader reads, what a config or the model's code names, and the licence.

    `sizes` lists the files under `prefix`. `modules` are the folders in modules.json.
    """

    def __init__(
        self,
        repo: Repo,
        prefix: str,
        sizes: Mapping[str, int],
        config: Mapping[str, Any],
        modules: tuple[str, ...],
    ) -> None:
        self._repo, self._prefix, self._sizes = repo, prefix, sizes
        self.names: set[str] = set()
        self._read_config(config, "")
        for name in sizes:
            in_part = name.startswith(modules) or _PARTS.fullmatch(dirname(name))
            if (
                kinds.is_loader_file(name)
                or kinds.is_licence(name)
                or _IN_FIXED_PLACES.fullmatch(name)
                or (in_part and _belongs_in_a_part(name))
            ):
                self._add(name)

    def _add(self, name: str) -> None:
        """Add a file, and the files that it names."""
        if name not in self._sizes or name in self.names:
            return
        self.names.add(name)
        is_code = name.endswith(".py")
        if (is_code or _LISTS_FILES.fullmatch(name)) and self._sizes[name] < 20 * MB:
            data = self._repo.read(self._prefix + name)
            # A broken file names nothing. Whatever loads it reports the fault.
            with suppress(ValueError, SyntaxError, RecursionError):
                if is_code:
                    self._read_code(ast.parse(data), dirname(name))
                else:
                    self._read_config(json.loads(data), dirname(name))

    def _read_config(self, config: Any, folder: str) -> None:
        for keys, text in _strings(config):
            path = normpath(join(folder, text))
            if any(key in _CLASS_KEYS for key in keys) and "." in text:
                self._add_module(folder, text.rpartition("--")[2].rpartition(".")[0])
            elif "." in basename(path) or "/" in path:
                self._add(path)
            # A bare word, such as a model type, names a folder only under a key that says so.
            if "/" in text or (keys and keys[-1].endswith(("path", "dir", "folder"))):
                self._add_part(path)

    def _read_code(self, module: ast.Module, folder: str) -> None:
        texts = set()
        run_on_import = (node for node in module.body if not _is_main_guard(node))
        for node in (inner for top in run_on_import for inner in ast.walk(top)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.add(node.value.removeprefix("./").strip("/"))
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_module("", alias.name)
            elif isinstance(node, ast.ImportFrom):
                start = join(folder, *[".."] * (node.level - 1)) if node.level else ""
                for alias in node.names:
                    self._add_module(start, f"{node.module or ''}.{alias.name}")
        for name in self._sizes:
            own = name.removeprefix(f"{folder}/")
            # A path may be joined from its components.
            if "." in basename(own) and (own in texts or texts.issuperset(own.split("/"))):
                self._add(name)
            elif _IN_A_PART.fullmatch(basename(own)) and dirname(own) in texts - {""}:
                self._add_part(dirname(name))

    def _add_module(self, folder: str, dotted: str) -> None:
        """Add a Python module and the packages around it."""
        for part in dotted.split("."):
            folder = normpath(join(folder, part))
            self._add(f"{folder}.py")
            self._add(normpath(f"{folder}/__init__.py"))

    def _add_part(self, folder: str) -> None:
        for name in self._sizes:
            if dirname(name) == folder and _belongs_in_a_part(name):
                self._add(name)


def _belongs_in_a_part(name: str) -> bool:
    """Whether a loader reads it in the folder of a sub-model, such as a codec or a projection."""
    tests = (kinds.is_loader_file, kinds.is_licence, kinds.is_main_weights, _IN_A_PART.fullmatch)
    return any(test(basename(name)) for test in tests)


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)


def _strings(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string in parsed JSON, with the keys above it. Labels and training paths are skipped."""
    if isinstance(value, str):
        yield keys, value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, keys)
    elif isinstance(value, dict):
        for key, item in value.items():
            if not is_training_key(key) and key not in ("id2label", "added_tokens_decoder"):
                yield from _strings(item, (*keys, key))
