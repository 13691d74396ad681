"""Removing the paths of someone's machine from configs and text that will be published."""

import re
from typing import Any

_DEEPEST = 64
_PATH = re.compile(r"(/[^/\s]+/|/(?=\w+$)|~\w*[/\\]|\.\.[/\\]|[A-Za-z]:[/\\]|\\\\\w|file:/)[^\n]*")
_PATH_IN_TEXT = re.compile(
    r"""(?:(?<![\w./:~-])|(?<=huggingface\.co/)|(?<=\w:)(?!//)|(?<=file://))
    (?:~|/(?:home|Users|root|mnt|media|data\w*|scratch|tmp|var|opt|srv|content|kaggle|work\w*
    |Volumes|private|nfs|gpfs|lustre|fsx|raid)|[A-Za-z]:(?=[/\\]\w))
    (?:[/\\]+[^\s/\\"'`<>()\[\],;]+)+""",
    re.VERBOSE,
)
# Tokens, labels and prompts may look like paths: AudioSet's classes are /m/09x0r and so on.
_MODEL_TEXT = re.compile(
    r"(?!.*_(path|dir|file)$).*(tokens?(_|$)|label|template|prompt|prefix|suffix|regex|pattern|stop).*"
)
_TRAINING_KEY = re.compile(
    r"\w*(output|log|logging|cache|save|data|dataset|train|eval|test|valid|validation|resume)"
    r"(_\w+)?_(dir|path|file|folder|checkpoint)s?|_?name_or_path"
)


def without_paths(config: Any, depth: int = 0) -> Any:
    """Parsed JSON without the entries whose value is a local path."""
    if depth > _DEEPEST:
        return config
    if isinstance(config, list):
        return [without_paths(item, depth + 1) for item in config if not _is_path("", item)]
    if not isinstance(config, dict):
        return config
    kept = {}
    for key, value in config.items():
        if _MODEL_TEXT.fullmatch(key) and not _PATH_IN_TEXT.fullmatch(str(value)):
            kept[key] = value
        elif not _is_path(key, value):
            kept[key] = (
                _own_classes(value) if key == "auto_map" else without_paths(value, depth + 1)
            )
    return kept


def text_without_paths(text: str) -> str:
    """Prose in which each path under a usual root, such as /home, is cut to its last component."""
    return _PATH_IN_TEXT.sub(lambda path: re.split(r"[/\\]", path[0])[-1], text)


def is_training_key(key: str) -> bool:
    """Whether a config's entry says where a run kept its data, its logs or its results."""
    return bool(_TRAINING_KEY.fullmatch(key))


def _is_path(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    return bool(_PATH.fullmatch(value) or (is_training_key(key) and re.search(r"[/\\]", value)))


def _own_classes(value: Any) -> Any:
    """transformers may save a class as `folder--module.Class`. The output has that module too."""
    if isinstance(value, dict):
        return {key: _own_classes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_own_classes(item) for item in value]
    return value.rpartition("--")[2] if _is_path("", value) else value
