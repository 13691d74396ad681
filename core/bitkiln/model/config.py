"""From a repo's config.json to a transformers config and model class, running none of its code."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from bitkiln.model.classes import nearest_class, needs_remote_code, remote_auto_class, untrusted
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import GB, limits
from bitkiln.wording.units import human_bytes

# These can name a Hub kernel or another file to load in place of the one that was checked.
_REDIRECTS = re.compile(
    r"_?(attn|experts)_implementation\w*|transformers_weights|configuration_files|_name_or_path"
)
_LAYER_COUNT = re.compile(r"(\w*_)?(layers|n_layer|num_layer|blocks|depths?|layers_per_block)")
_OTHER_COUNT = re.compile(r"(\w*_)?(num|n)_\w*(experts|labels|classes|codebooks|stages|heads)")
_MOST_OTHERS = 100_000
_MOST_TABLE_BYTES = 2 * GB


def without_redirects(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_redirects(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _REDIRECTS.fullmatch(key)
    }


def load_config(config: Mapping[str, Any], code: Mapping[str, bytes] | None) -> tuple[Any, Any]:
    """The config object and the model class. `code` is the repo's Python, if that is to be run."""
    check_counts(config)
    remote = code is not None
    if needs_remote_code(config) and not remote:
        raise untrusted()
    if not remote:
        _check_model_type(config.get("model_type"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(without_redirects(config)))
        for name, content in (code or {}).items():
            Path(folder, name).write_bytes(content)
        try:
            loaded = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote)
            if remote:
                return loaded, _remote_class(config, folder)
            return loaded, getattr(transformers, nearest_class(config, loaded.model_type))
        except BitkilnError:
            raise
        except Exception as error:
            raise bad_config(error) from None


def bad_config(error: Exception, library: str = "transformers") -> BitkilnError:
    cause = " ".join(str(error).split())[:300]
    return BitkilnError(
        f"{library} cannot build a model from config.json ({type(error).__name__}: {cause}). "
        "Correct that, or restore the file from the original model."
    )


def check_counts(config: Mapping[str, Any]) -> None:
    """Refuse huge counts, since config classes build lists of that length."""
    for section in _sections(config):
        _check_backbone(section)
        for key, value in section.items():
            if _LAYER_COUNT.fullmatch(key) and "window" not in key:
                # Stages each have a depth; other lists, such as layer numbers, are no counts.
                count = sum(_numbers(value)) if "depth" in key else max(_numbers(value), default=0)
                limits().check("max_layers", count, f"config.json claims {count:,} layers ({key})")
            elif _OTHER_COUNT.fullmatch(key) and max(_numbers(value), default=0) > _MOST_OTHERS:
                raise BitkilnError(
                    f"config.json gives {key} as {max(_numbers(value)):,}, and bitkiln takes at "
                    f"most {_MOST_OTHERS:,}. Correct the file."
                )


def check_tables(module: Any) -> None:
    """Position tables and masks are computed from the config, so no header bounds their size."""
    stored = module.state_dict().keys()
    tables = {name: table.nbytes for name, table in module.named_buffers() if name not in stored}
    if (size := sum(tables.values())) > _MOST_TABLE_BYTES:
        raise BitkilnError(
            f"config.json describes {human_bytes(size)} of computed tables, such as "
            f"{max(tables, key=lambda name: tables[name])}, more than any real model has. "
            "Correct the file."
        )


def _check_backbone(section: Mapping[str, Any]) -> None:
    """Given only a backbone's name, transformers asks the Hub for it, with the saved login."""
    name, timm = section.get("backbone"), section.get("model_type") == "timm_backbone"
    named = isinstance(name, str) and ("/" in name or not (timm or section.get("backbone_config")))
    if named or section.get("use_pretrained_backbone") is True:
        raise BitkilnError(
            "config.json takes a part of the model from another repo (backbone). "
            "Save the model again with transformers, which writes that part's config out."
        )


def _sections(value: Any, depth: int = 0) -> Iterator[Mapping[str, Any]]:
    """The config, and every mapping inside it."""
    if depth > 32:
        raise BitkilnError("config.json is nested too deeply. Restore it from the original model.")
    if isinstance(value, Mapping):
        yield {str(name): inner for name, inner in value.items()}
        value = [inner for name, inner in value.items() if name != "label2id"]
    for inner in value if isinstance(value, list | tuple) else ():
        yield from _sections(inner, depth + 1)


def _numbers(value: Any) -> list[float]:
    waiting, found = [value], []
    while waiting:
        if isinstance(item := waiting.pop(), list | tuple):
            waiting += item
        elif isinstance(item, int | float):
            found.append(item)
    return found


def _check_model_type(model_type: object) -> None:
    if not isinstance(model_type, str):
        raise BitkilnError(
            "config.json has no model_type, so this is not a transformers model. "
            "Give a repo that transformers or diffusers can load."
        )
    if model_type not in CONFIG_MAPPING_NAMES:
        raise BitkilnError(
            f"transformers {transformers.__version__} does not know the model type "
            f"{model_type[:80]!r}; the model may be newer than it. Upgrade bitkiln, which brings "
            "a newer transformers, or check model_type in config.json."
        )


def _remote_class(config: Mapping[str, Any], folder: str) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    return get_class_from_dynamic_module(config["auto_map"][remote_auto_class(config)], folder)
