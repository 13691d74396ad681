"""The edits to a base's config.json that an adapter calls for. Each one edits in place."""

import re
from collections.abc import Mapping
from typing import Any

from bitkiln.model import classes
from bitkiln.model.adapter.changes import Changes, Place, vocabulary_paths
from bitkiln.model.adapter.settings import USE_PEFT, Settings
from bitkiln.model.config import check_counts
from bitkiln.model.skeleton import CLASSIFIER, Skeleton
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import TensorInfo

_TASKS = {
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}

_OTHER_CLASSIFIER = re.compile(r"For(Image|Audio|Video)Classification")


def stated_class(config: Mapping[str, Any], settings: Settings, remote: bool) -> str | None:
    """The class whose head the adapter says that it trained."""
    task, model_type = settings.task_type.strip().upper(), str(config.get("model_type"))
    # Image and audio classifiers are trained under the text task's name too.
    if task == "SEQ_CLS" and _OTHER_CLASSIFIER.search(str(config.get("architectures"))):
        return None
    if task not in _TASKS:
        noted = noted_class(settings, model_type) or ""
        has_head = noted.endswith(("Classification", "QuestionAnswering"))
        return noted if has_head and not remote else None
    auto = "AutoModelFor" + _TASKS[task].title().replace("_", "")
    own = classes.offered_classes(config).get(auto)
    if found := own if remote else classes.class_for(_TASKS[task], model_type):
        return found
    raise BitkilnError(
        f"The adapter's task_type is {task}, and transformers has no such head for the "
        f"model type {model_type[:80]}. {USE_PEFT}"
    )


def noted_class(settings: Settings, model_type: str) -> str | None:
    """Without a task type, peft notes the class that it wrapped."""
    return classes.stock_class(
        [str((settings.auto_mapping or {}).get("base_model_class"))], model_type
    )


def set_labels(
    config: dict[str, Any], skeleton: Skeleton, changes: Changes, infos: Mapping[str, TensorInfo]
) -> None:
    if skeleton.kind != CLASSIFIER or not skeleton.linears:
        return
    count = _saved_rows(f"{list(skeleton.linears)[-1]}.weight", changes, infos)
    labels = config.get("id2label")
    named = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    if count and count != named:
        check_counts({"num_labels": count})
        for stale in ("num_labels", "_num_labels", "problem_type"):
            config.pop(stale, None)
        config["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
        config["label2id"] = {f"LABEL_{number}": number for number in range(count)}


def set_vocabulary(
    config: dict[str, Any], skeleton: Skeleton, changes: Changes, infos: Mapping[str, TensorInfo]
) -> None:
    text = skeleton.config.get_text_config(decoder=True)
    old = getattr(text, "vocab_size", None)
    for path in vocabulary_paths(skeleton):
        if old and path and (rows := _saved_rows(path, changes, infos)):
            # Some embeddings have a fixed number of rows beyond the vocabulary.
            if added := rows - skeleton.tensors[path].shape[0]:
                for section in _text_sections(config, skeleton, "vocab_size"):
                    section["vocab_size"] = old + added
            return


def untie(config: dict[str, Any], skeleton: Skeleton) -> None:
    for section in (config, *_text_sections(config, skeleton, "tie_word_embeddings")):
        section["tie_word_embeddings"] = False


def _saved_rows(path: str, changes: Changes, infos: Mapping[str, TensorInfo]) -> int:
    change = changes.get(Place(path))
    shape = infos[change.whole].shape if change and change.whole else ()
    return shape[0] if len(shape) == 2 and shape[1] else 0


def _text_sections(config: dict[str, Any], skeleton: Skeleton, key: str) -> list[dict[str, Any]]:
    """The text model's part of the config, and the top level too if it repeats `key`."""
    text = skeleton.config.get_text_config(decoder=True)
    nested = [
        section
        for name, section in config.items()
        if isinstance(section, dict) and getattr(skeleton.config, name, None) is text
    ]
    return nested if nested and key not in config else [config, *nested]
