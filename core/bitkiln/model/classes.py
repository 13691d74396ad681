"""Which model class a config stands for: one of transformers', or one in the repo's own code."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError

BARE = ""
"""The task of a model without a head."""

# In the order in which they are tried for a config that names no class.
_TASKS = (
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    BARE,
    "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLASSIFICATION",
    "QUESTION_ANSWERING",
    "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
    "CTC",
)


def class_for(task: str, model_type: str) -> str | None:
    """The name of the class that transformers' Auto class for `task` builds."""
    mapping = f"MODEL_FOR_{task}_MAPPING_NAMES" if task else "MODEL_MAPPING_NAMES"
    names = getattr(modeling_auto, mapping).get(model_type)
    return names if names is None or isinstance(names, str) else str(names[0])


def stock_classes(model_type: str) -> list[str]:
    names = (class_for(task, model_type) for task in _TASKS)
    return list(dict.fromkeys(filter(None, names)))


def declared(config: Mapping[str, Any]) -> list[str]:
    names = config.get("architectures")
    return [str(name) for name in names] if isinstance(names, list) else []


def stock_class(names: Iterable[str], model_type: str) -> str | None:
    """The first of `names` that is a class for this type, ignoring case and a wrapper's prefix."""
    if model_type not in CONFIG_MAPPING_NAMES:
        return None
    config_class = transformers.CONFIG_MAPPING[model_type]
    for name in names:
        for tail in (name[start.start() :] for start in re.finditer("[A-Z]", name[:200])):
            found = getattr(transformers, tail, None)
            wanted = getattr(found, "config_class", None)
            if isinstance(wanted, type) and issubclass(config_class, wanted):
                return tail
        for known in stock_classes(model_type):
            if name.lower().endswith(known.lower()):
                return known
    return None


def nearest_class(config: Mapping[str, Any], model_type: str) -> str:
    """The declared class, else one for the same task, else the type's most usual."""
    names, known = declared(config), stock_classes(model_type)
    if found := stock_class(names, model_type):
        return found
    if not known:
        raise BitkilnError(
            f"transformers has no model class for the type {model_type}. "
            "Name one under `architectures` in config.json."
        )
    tasks = tuple(name[name.rindex("For") :] for name in names if "For" in name)
    return next((name for name in known if name.endswith(tasks)), known[0])


def offered_classes(config: Mapping[str, Any]) -> dict[str, str]:
    """The models in the repo's own code, by the Auto class that loads each."""
    listed = config.get("auto_map")
    pairs = listed.items() if isinstance(listed, dict) else ()
    return {auto: str(place).rpartition(".")[2] for auto, place in pairs if "Model" in auto}


def needs_remote_code(config: Mapping[str, Any]) -> bool:
    return "auto_map" in config and str(config.get("model_type")) not in CONFIG_MAPPING_NAMES


def declares_own_class(config: Mapping[str, Any]) -> bool:
    """Whether the class is one that only the repo's code has, whatever the model type."""
    own = set(offered_classes(config).values()).intersection(declared(config))
    return any(stock_class([name], str(config.get("model_type"))) != name for name in own)


def remote_auto_class(config: Mapping[str, Any]) -> str:
    """The Auto class under which the repo's code offers its architecture."""
    offered, names = offered_classes(config), tuple(declared(config))
    return max(offered, key=lambda auto: (any(n.endswith(offered[auto]) for n in names), len(auto)))


def untrusted() -> BitkilnError:
    return BitkilnError(
        "This model needs the Python code in its own repo. Read that code, then on your "
        "own machine ",
        Use("trust_remote_code", True),
        ". The app never runs it.",
    )
