"""The source's own model card."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB
from bitkiln.storage.local_paths import text_without_paths
from bitkiln.storage.repo import Repo
from bitkiln.storage.text_files import decode_text

_INHERITED = (
    *("license", "license_name", "license_link"),
    *("language", "pipeline_tag", "library_name", "tags"),
)
# They describe the source's files, and would be untrue of the output's.
_FORMAT_TAG = re.compile(
    r"(?i)bitkiln|safetensors|pytorch|tf|jax|rust|onnx|openvino|coreml|transformers\.js|peft|q?lora"
    r"|gguf|ggml|llama[.-]?cpp|imatrix|mlx\d?|awq|gptq|exl\d|bitsandbytes|compressed-tensors"
    r"|quantized|\d+-?bits?|(bf|fp|nf|nvfp|mxfp|int)\d+(_block)?|w\d+a\d+|i?q\d_\w+|gguf_\w+"
    r"|base_model:.*"
)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class SourceCard:
    metadata: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    problem: str | None = None

    @property
    def taken(self) -> bool:
        return bool(self.metadata or self.text)


def read_card(repo: Repo) -> SourceCard:
    """A card that cannot be read never stops a job, but `problem` says what was lost.

    In a local folder, a README without a card's header may be anyone's notes, and is left out.
    """
    card = _read(repo)
    metadata = {k: v for k, v in card.metadata.items() if text_without_paths(str(v)) == str(v)}
    tags = card.metadata.get("tags", [])
    tags = [t for t in ([tags] if isinstance(tags, str) else tags) if text_without_paths(t) == t]
    metadata["tags"] = [tag for tag in tags if not _FORMAT_TAG.fullmatch(tag)]
    text = text_without_paths(card.text) if repo.folder else card.text
    return SourceCard({key: value for key, value in metadata.items() if value}, text, card.problem)


def _read(repo: Repo) -> SourceCard:
    name = next((name for name in repo.files if name.lower() == "readme.md"), None)
    if name is None:
        return SourceCard()
    check = "Check the licence in the new card."
    if repo.files[name] > MB:
        return SourceCard(problem=f"The source's {name} is over 1 MB and was left out. {check}")
    try:
        text = decode_text(repo.read(name), f"The source's {name}")
    except BitkilnError as error:
        if type(error) is not BitkilnError:
            raise
        return SourceCard(problem=f"{error} It was left out. {check}")
    problem = f"The YAML header of the source's {name} is broken, and was read in part. {check}"
    if not (found := _FRONT_MATTER.match(text)):
        unclosed = re.match(r"\s*---[ \t]*\n[\w-]+:", text)
        if unclosed:
            return SourceCard(_salvage(text), text, problem)
        return SourceCard(text="" if repo.folder else text)
    if (metadata := _parse(found[1])) is None:
        return SourceCard(_salvage(found[1]), text[found.end() :], problem)
    return SourceCard(metadata, text[found.end() :])


def _parse(header: str) -> dict[str, Any] | None:
    try:
        # Every value stays text, so that Norwegian, `no`, does not become false.
        content = yaml.load(header, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError):
        return None
    if not isinstance(content, dict):
        return None
    return {key: content[key] for key in _INHERITED if _is_plain(content.get(key))}


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(isinstance(i, str) and i not in ("", "null", "~") for i in items)


def _salvage(header: str) -> dict[str, Any]:
    """The entries that parse on their own."""
    metadata: dict[str, Any] = {}
    for entry in re.split(r"\n(?=[\w-]+:)|\n\n", header):
        if entry.startswith(_INHERITED):
            metadata = (_parse(entry) or {}) | metadata
    return metadata
