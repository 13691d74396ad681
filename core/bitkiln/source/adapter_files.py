"""Replacing the base's tokenizer, templates and other side files by an adapter's."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from bitkiln.formats.reading.source import Model
from bitkiln.inputs.text.windows import load_tokenizer
from bitkiln.storage.file_kinds import is_legal
from bitkiln.storage.repo import Repo
from bitkiln.storage.text_files import TOKENIZER_FILE, has_tokenizer, read_json

_JINJA = "chat_template.jinja"
_TOKENIZER = "tokenizer_config.json"
_PROCESSOR = "processor_config.json"
_GENERATION = "generation_config.json"
_TEMPLATE_FILE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")


@dataclass(frozen=True)
class SideFile:
    repo: Repo
    file: str


Files = Mapping[str, SideFile]
Made = dict[str, Callable[[Path], str]]
"""Generated files. Each function takes the folder of copied files, and gives the text."""


def combine(base: Files, adapter: Files, source: Model) -> tuple[dict[str, SideFile], Made]:
    """The merged model's files. A base's file that a loader would prefer is dropped."""
    own_folders = {name.partition("/")[0] for name in adapter if "/" in name}
    own_tokenizer, own_template = has_tokenizer(adapter), _has_own_template(base, adapter)
    found = {
        name: file
        for name, file in base.items()
        if name.partition("/")[0] not in own_folders
        and not (own_tokenizer and TOKENIZER_FILE.fullmatch(name))
        and not (own_template and _TEMPLATE_FILE.fullmatch(name))
        and not (_TOKENIZER in adapter and name == "special_tokens_map.json")
    }
    for name, file in adapter.items():
        found[f"ADAPTER_{name}" if is_legal(name) and name in found else name] = file
    made: Made = {}
    if _JINJA not in found and (template := _shared_template(base, adapter, own_template)):
        made[_JINJA] = lambda folder: template
    if "preprocessor_config.json" in adapter and _PROCESSOR not in adapter:
        processor = _json(base, _PROCESSOR)
        if processor.pop("image_processor", None) or processor.pop("feature_extractor", None):
            made[_PROCESSOR] = lambda folder: json.dumps(processor, indent=2)
    new_end = _end_token(adapter) not in (None, _end_token(base)) and has_tokenizer(found)
    ends = _ids(source.config.get("eos_token_id"))
    if ends == _ids(source.checkpoint.config.get("eos_token_id")) or _GENERATION in adapter:
        ends = []
    if (new_end or ends) and source.skeleton.module.can_generate():
        made[_GENERATION] = partial(_generation, _json(found, _GENERATION), ends, source)
    return found, made


def _has_own_template(base: Files, adapter: Files) -> bool:
    """Whether the adapter's chat template is more than a saved copy of the base's."""
    if any(map(_TEMPLATE_FILE.fullmatch, adapter)):
        return True
    unchanged = _JINJA not in base and _templates(adapter) == _templates(base)[:1]
    return bool(_templates(adapter)) and not unchanged


def _shared_template(base: Files, adapter: Files, own: bool) -> str | None:
    """The template to write as chat_template.jinja, so that tokenizer and processor share it."""
    if own:
        hid = any(map(_TEMPLATE_FILE.fullmatch, base)) or "chat_template.json" in adapter
        templates = _templates(adapter) if hid else []
    else:
        lost = (_TOKENIZER in adapter or has_tokenizer(adapter)) and not _templates(adapter)
        templates = _templates(base) if lost else []
    alike = templates and all(template == templates[0] for template in templates)
    return templates[0] if alike and isinstance(templates[0], str) else None


def _templates(files: Files) -> list[Any]:
    places = (_TOKENIZER, "chat_template.json", _PROCESSOR)
    return [found for name in places if (found := _json(files, name).get("chat_template"))]


def _end_token(files: Files) -> object:
    places = (_TOKENIZER, "special_tokens_map.json")
    token = next((found for name in places if (found := _json(files, name).get("eos_token"))), None)
    return token.get("content") if isinstance(token, dict) else token


def _generation(settings: dict[str, Any], ends: list[int], source: Model, folder: Path) -> str:
    """`generate` stops only at the tokens in this file, whatever the tokenizer says."""
    if not settings:
        inherited = transformers.GenerationConfig.from_model_config(source.skeleton.config)
        settings = inherited.to_diff_dict() | {"_from_model_config": False}
    if has_tokenizer(path.name for path in folder.iterdir()):
        ends = [*_ids(load_tokenizer(folder, source.skeleton).eos_token_id), *ends]
    stops = list(dict.fromkeys([*ends, *_ids(settings.get("eos_token_id"))]))
    return json.dumps(settings | {"eos_token_id": stops or None}, indent=2) + "\n"


def _ids(value: object) -> list[int]:
    return [n for n in (value if isinstance(value, list) else [value]) if isinstance(n, int)]


def _json(files: Files, name: str) -> dict[str, Any]:
    return read_json(files[name].repo, files[name].file, "max_header_mb") if name in files else {}
