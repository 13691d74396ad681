"""What becomes of each file in one folder: it is used, copied, or left out for a reason."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from bitkiln.records.errors import BitkilnError
from bitkiln.records.files import FileAction, SourceFile
from bitkiln.records.limits import MB, limits, variable
from bitkiln.records.version import REPORT_FILE
from bitkiln.storage import file_kinds as kinds
from bitkiln.storage.repo import Repo
from bitkiln.storage.text_files import TOKENIZER_FILE, decode_text, read_json

Verdict = tuple[FileAction, str]

_USEFUL = re.compile(r"(?i).+\.(json|jinja2?|txt|md|ya?ml|py|png|jpe?g|svg)")
_PICTURE = re.compile(r"(?i).+\.(png|jpe?g|svg)")
_KNOWN_FOLDERS = re.compile(r"additional_chat_templates|licenses?|\d+_\w+|assets|figures")
_PART_FOLDERS = re.compile(r"\w*(tokenizer|processor)\w*|language_model")
_PRIVATE = re.compile(r"(?i)\..*|(stored_)?tokens?(\.txt)?|.*(secret|credential).*")
_STALE = re.compile(
    r"(?i)adapter_config\.json|config\.json|.*\.index\.(\w+\.)?json|params\.json|recipe\.yaml"
    r"|(hf_)?quant(ize|ization)?_config\.json|bitkiln-.*"
)
_LARGEST_PICTURE = 5 * MB
_COPY: Verdict = ("copy", "")
_SIDE_WEIGHTS: Verdict = ("copy", "weights beside the model's, copied unchanged")


class Folder:
    """The files under `prefix`. `used` gives the purpose of those that were read, by file.

    `config` and `weight_bytes` are the model's. Without a config, no other weights are taken.
    """

    def __init__(
        self,
        repo: Repo,
        prefix: str,
        used: Mapping[str, str],
        config: Mapping[str, Any] | None,
        weight_bytes: int,
    ) -> None:
        self._repo, self._prefix, self._used = repo, prefix, used
        self._config, self._weight_bytes = config, weight_bytes
        inside = (item for item in repo.files.items() if item[0].startswith(prefix))
        self._sizes = {file.removeprefix(prefix): size for file, size in inside}
        self._doubted: set[str] = set()

    def files(self) -> Iterator[SourceFile]:
        verdicts = {name: self._known(name) for name in self._sizes}
        sure = [name for name, verdict in verdicts.items() if verdict == _COPY]
        units = self._weigh([name for name, verdict in verdicts.items() if not verdict], sure)
        for file, size in self._repo.files.items():
            name = file.removeprefix(self._prefix)
            if file in self._used:
                yield SourceFile(file, size, "use", self._used[file])
            elif not file.startswith(self._prefix):
                yield SourceFile(file, size, "leave", "outside the model's folder")
            else:
                verdict = verdicts[name] or units.get(_unit(name)) or self._plain(name)
                base = name.rpartition("/")[2]
                if verdict == _SIDE_WEIGHTS and not (kinds.holds_weights(base) or _is_useful(base)):
                    verdict = self._plain(name)
                doubted = not verdicts[name] and _unit(name) in self._doubted
                yield SourceFile(file, size, *verdict, matters=doubted)

    def _known(self, name: str) -> Verdict | None:
        """What the name alone decides."""
        folder, _, base = name.rpartition("/")
        if self._prefix + name in self._used:
            return "use", ""
        if name.lower() == "readme.md":
            return "use", "the card"
        if _PRIVATE.fullmatch(base) or "/." in f"/{folder}" or "__pycache__" in folder:
            return "leave", "hidden, or may hold a secret"
        if kinds.is_training_state(name) and not self._is_named(base):
            return "leave", "kept from training"
        if kinds.is_export(name):
            return "leave", "for another runtime"
        if name == REPORT_FILE or (not folder and _STALE.fullmatch(name)):
            return "leave", "describes weights that the output does not have"
        if not folder and kinds.is_main_weights(name):
            return "leave", "another copy of the weights, which a loader passes over"
        if f"{_unit(name)}{REPORT_FILE}" in self._sizes:
            return "leave", "another output of bitkiln"
        if base == "pytorch_model.bin" and f"{folder}/model.safetensors" in self._sizes:
            return "leave", "another copy of the weights, which a loader passes over"
        if _PICTURE.fullmatch(base) and self._sizes[name] > _LARGEST_PICTURE:
            return "leave", f"a picture of over {_LARGEST_PICTURE // MB} MB"
        if folder and (name.startswith(self._modules) or _PART_FOLDERS.fullmatch(_unit(name)[:-1])):
            return _COPY if self._config is not None or not kinds.holds_weights(name) else None
        return _COPY if not folder and _is_useful(name) else None

    def _weigh(self, names: list[str], sure: list[str]) -> dict[str, Verdict]:
        """Other weights go or stay a file or a subfolder at a time, the smallest first."""
        sizes, counts, weights = Counter[str](), Counter[str](), Counter[str]()
        for name in names:
            sizes[_unit(name)] += self._sizes[name]
            counts[_unit(name)] += 1
            if kinds.holds_weights(name):
                weights[_unit(name)] += self._sizes[name]
        size, count = sum(self._sizes[name] for name in sure), len(sure)
        verdicts: dict[str, Verdict] = {}
        for unit in sorted(weights, key=lambda unit: (sizes[unit], unit)):
            if self._config is None:
                verdicts[unit] = ("leave", "no part of this model")
            elif self._is_same_kind(unit):
                verdicts[unit] = ("leave", "another model or adapter")
            elif problem := self._obstacle(
                unit, weights[unit], size + sizes[unit], count + counts[unit]
            ):
                verdicts[unit] = ("leave", problem)
                self._doubted.add(unit)
            else:
                verdicts[unit] = _SIDE_WEIGHTS
                size, count = size + sizes[unit], count + counts[unit]
        return verdicts

    def _obstacle(self, unit: str, weights: int, size: int, count: int) -> str | None:
        """`size` and `count` are those of all side files, if this unit is one."""
        if self._is_named(unit):
            return None
        if any(abs(weights - self._weight_bytes * n) < 0.03 * weights for n in (0.5, 1, 2)):
            return "as large as a copy of the model"
        for limit, value in (("max_side_files_mb", size / MB), ("max_side_files", count)):
            if 0 < getattr(limits(), limit) < value:
                return f"more than {variable(limit)} allows"
        return None

    def _is_same_kind(self, unit: str) -> bool:
        is_adapter = f"{self._prefix}adapter_config.json" in self._used
        if is_adapter and f"{unit}adapter_config.json" in self._sizes:
            return True
        kind = (self._config or {}).get("model_type")
        return self._json(f"{unit}config.json").get("model_type") == kind and not self._is_named(
            unit
        )

    def _plain(self, name: str) -> Verdict:
        folder, _, base = name.rpartition("/")
        package = base.endswith(".py") and "auto_map" in (self._config or ())
        if (_KNOWN_FOLDERS.fullmatch(folder) and _is_useful(base)) or package:
            return _COPY
        if self._is_named(base) or self._is_named(_unit(name)):
            return "copy", "the model's config or code names it"
        return "leave", "no loader reads it"

    def _is_named(self, unit: str) -> bool:
        """A folder has to be named by a config. In code, a plain word is too common to count."""
        if unit.endswith("/"):
            return f'"{unit}' in self._config_text or f'"./{unit}' in self._config_text
        return "." in unit and unit in self._named_files

    @cached_property
    def _config_text(self) -> str:
        return json.dumps(self._config)

    @cached_property
    def _named_files(self) -> set[str]:
        texts = [self._config_text]
        for name, size in self._sizes.items() if "auto_map" in (self._config or ()) else ():
            if name.endswith((".py", "_config.json")) and "/" not in name and size < MB:
                texts.append(self._repo.read(self._prefix + name).decode(errors="replace"))
        return {word for text in texts for word in re.findall(r"[\w.-]+", text)}

    @cached_property
    def _modules(self) -> tuple[str, ...]:
        """The folders of a sentence-transformers model's modules, with their slashes."""
        if self._config is None or (size := self._sizes.get("modules.json")) is None:
            return ()
        limits().check("max_config_mb", size / MB, f"modules.json is {size / MB:,.0f} MB")
        text = decode_text(self._repo.read(f"{self._prefix}modules.json"), "modules.json")
        try:
            paths = [module["path"].removeprefix("./").strip("/") for module in json.loads(text)]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise BitkilnError(
                "modules.json is not a list of modules with a path each. "
                "Restore it from the original model."
            ) from None
        return tuple(f"{path}/" for path in paths if path)

    def _json(self, name: str) -> dict[str, Any]:
        """Empty for a file that is absent or broken: it is no part of the model itself."""
        try:
            return read_json(self._repo, self._prefix + name) if name in self._sizes else {}
        except BitkilnError as error:
            if type(error) is not BitkilnError:
                raise
            return {}


def _unit(name: str) -> str:
    """A top-level file's name, or the outermost folder's with its slash."""
    return "".join(name.partition("/")[:2])


def _is_useful(name: str) -> bool:
    known = _USEFUL.fullmatch(name) or TOKENIZER_FILE.fullmatch(name) or kinds.is_legal(name)
    return bool(known) and not kinds.holds_weights(name)
