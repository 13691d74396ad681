"""What becomes of each file in one folder: it is used, copied, or left out for a reason.

A local folder gives only the files that its model needs. A Hub repo was published as a model, so
it gives all but what is known to be of no use.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from bitkiln.records.errors import BitkilnError
from bitkiln.records.files import UNREAD, FileAction, SourceFile
from bitkiln.records.limits import MB, limits, variable
from bitkiln.records.version import REPORT_FILE
from bitkiln.source.card import read_card
from bitkiln.source.needed import NeededFiles
from bitkiln.storage import file_kinds as kinds
from bitkiln.storage.repo import Repo
from bitkiln.storage.text_files import TOKENIZER_FILE, decode_text, read_json

Verdict = tuple[FileAction, str]

_USEFUL = re.compile(r"(?i).+\.(json|jinja2?|txt|md|ya?ml|py|png|jpe?g|svg)")
_PICTURE = re.compile(r"(?i).+\.(png|jpe?g|svg)")
_KNOWN_FOLDERS = re.compile(r"additional_chat_templates|licenses?|\d+_\w+|assets|figures")
_PART_FOLDERS = re.compile(r"\w*(tokenizer|processor)\w*|language_model")
_STALE = re.compile(
    r"(?i)adapter_config\.json|config\.json|.*\.index\.(\w+\.)?json|params\.json|recipe\.yaml"
    r"|(hf_)?quant(ize|ization)?_config\.json|bitkiln-.*"
)
_LARGEST_PICTURE = 5 * MB
_COPY: Verdict = ("copy", "")
_SIDE_WEIGHTS: Verdict = ("copy", "weights beside the model's, copied unchanged")
_SECOND_COPY: Verdict = ("leave", "another copy of the weights, which loaders ignore")
_OTHER_MODEL: Verdict = ("leave", "another model or adapter")
_DATA: Verdict = ("leave", "training data or results")


def matches(pattern: str, name: str) -> bool:
    """A glob whose `*` stays within a folder, and `**` does not. A folder stands for its files."""
    pattern = pattern.replace("\\", "/").removeprefix("./").rstrip("/")
    if pattern == name or kinds.may_be_secret(name):
        return pattern == name
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    wanted, parts = pattern.split("/"), name.split("/")
    return len(wanted) <= len(parts) and all(map(fnmatchcase, parts, wanted))


class Folder:
    """The files under `prefix`. `used` gives the purpose of those that were read, by file.

    `config` and `weight_bytes` are the model's. Without a config, no other weights are taken.
    An adapter's folder may replace any of `base_modules`.
    """

    def __init__(
        self,
        repo: Repo,
        prefix: str,
        used: Mapping[str, str],
        config: Mapping[str, Any] | None,
        weight_bytes: int,
        base_modules: tuple[str, ...] = (),
    ) -> None:
        self._base_modules = base_modules
        self._repo, self._prefix, self._used = repo, prefix, used
        self._config, self._weight_bytes = config, weight_bytes
        inside = (item for item in repo.files.items() if item[0].startswith(prefix))
        self._sizes = {file.removeprefix(prefix): size for file, size in inside}
        self._may_be_needed: set[str] = set()

    def files(self) -> Iterator[SourceFile]:
        verdicts = self._local_verdicts() if self._repo.folder else self._hub_verdicts()
        for file, size in self._repo.files.items():
            name, inside = file.removeprefix(self._prefix), file.startswith(self._prefix)
            action, reason = verdicts[name] if inside else ("leave", "outside the model's folder")
            if file in self._used:
                action, reason = "use", self._used[file]
            yield SourceFile(
                name=file,
                bytes=size,
                action=action,
                reason=reason,
                matters=inside and name in self._may_be_needed,
                includable=inside and action == "leave" and not _clash(name),
            )

    def _excluded(self, name: str, named: bool) -> Verdict | None:
        """What is copied from no source. `named` says that the config or the code names it."""
        folder, _, base = name.rpartition("/")
        if self._prefix + name in self._used:
            return "use", ""
        if name.lower() == "readme.md" and (not self._repo.folder or read_card(self._repo).taken):
            return "use", "the card"
        if kinds.may_be_secret(name):
            return "leave", "hidden, or may hold a secret"
        if kinds.is_training_state(name) and not named:
            return "leave", "kept from training"
        if kinds.is_training_data(name) and not named:
            return _DATA
        if kinds.is_export(name):
            return "leave", "for another runtime"
        if f"{_unit(name)}{REPORT_FILE}" in self._sizes:
            return "leave", "another output of bitkiln"
        if base == "pytorch_model.bin" and f"{folder}/model.safetensors" in self._sizes:
            return _SECOND_COPY
        return _clash(name)

    def _local_verdicts(self) -> dict[str, Verdict]:
        config, modules = self._config or {}, self.modules + self._base_modules
        needed = NeededFiles(self._repo, self._prefix, self._sizes, config, modules).names
        verdicts = {}
        for name in self._sizes:
            verdict = self._excluded(name, name in needed)
            if not verdict and name in needed:
                verdict = _COPY
            elif not verdict and self._is_same_kind(_unit(name)):
                verdict = _OTHER_MODEL
            elif verdict in (None, _DATA) and kinds.holds_weights(name):
                self._may_be_needed.add(name)
            verdicts[name] = verdict or ("leave", UNREAD)
        return verdicts

    def _hub_verdicts(self) -> dict[str, Verdict]:
        known = {name: verdict for name in self._sizes if (verdict := self._by_name(name))}
        rest = [name for name in self._sizes if name not in known]
        units = self._weigh(rest, [name for name, verdict in known.items() if verdict == _COPY])
        for name in rest:
            verdict, base = units.get(_unit(name)), name.rpartition("/")[2]
            idle = verdict == _SIDE_WEIGHTS and not (kinds.holds_weights(base) or _is_useful(base))
            known[name] = verdict if verdict and not idle else self._plain(name)
        return known

    def _by_name(self, name: str) -> Verdict | None:
        folder, _, base = name.rpartition("/")
        if excluded := self._excluded(name, self._is_named(base)):
            return excluded
        if _PICTURE.fullmatch(base) and self._sizes[name] > _LARGEST_PICTURE:
            return "leave", f"a picture of over {_LARGEST_PICTURE // MB} MB"
        if folder and (name.startswith(self.modules) or _PART_FOLDERS.fullmatch(_unit(name)[:-1])):
            return _COPY if self._config is not None or not kinds.holds_weights(name) else None
        return _COPY if not folder and _is_useful(name) else None

    def _weigh(self, names: list[str], sure: list[str]) -> dict[str, Verdict]:
        """Other weights are copied by the whole file or subfolder, the smallest first."""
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
                verdicts[unit] = _OTHER_MODEL
            elif problem := self._obstacle(
                unit, weights[unit], size + sizes[unit], count + counts[unit]
            ):
                verdicts[unit] = ("leave", problem)
                self._may_be_needed.update(name for name in names if _unit(name) == unit)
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
        same = kind and self._json(f"{unit}config.json").get("model_type") == kind
        return bool(same) and not self._is_named(unit)

    def _plain(self, name: str) -> Verdict:
        folder, _, base = name.rpartition("/")
        package = base.endswith(".py") and "auto_map" in (self._config or ())
        if (_KNOWN_FOLDERS.fullmatch(folder) and _is_useful(base)) or package:
            return _COPY
        if self._is_named(base) or self._is_named(_unit(name)):
            return "copy", "the model's config or code names it"
        return "leave", UNREAD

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
    def modules(self) -> tuple[str, ...]:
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


def _clash(name: str) -> Verdict | None:
    """Why a file cannot lie in an output, where a loader would take it for the output's own."""
    if "/" in name:
        return None
    if name.lower() == "readme.md":
        return "leave", "not a model card"
    if _STALE.fullmatch(name):
        return "leave", "describes weights that the output does not have"
    is_model = kinds.is_main_weights(name) or (kinds.is_gguf(name) and not kinds.is_projector(name))
    return _SECOND_COPY if is_model else None


def _unit(name: str) -> str:
    """A top-level file's name, or the outermost folder's with its slash."""
    return "".join(name.partition("/")[:2])


def _is_useful(name: str) -> bool:
    known = _USEFUL.fullmatch(name) or TOKENIZER_FILE.fullmatch(name) or kinds.is_legal(name)
    return bool(known) and not kinds.holds_weights(name)
