"""What each key in an adapter's file is for, read from the names that peft gives."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from bitkiln.records.errors import BitkilnError

A, B, BIAS, MAGNITUDE, TOKENS = "A", "B", "bias", "magnitude", "tokens"
# Whole tensors. Where a file has several for one parameter, peft uses the first listed here.
TRAINED, SAVED, FROZEN = WHOLE = ("trained", "saved", "frozen")

_PREFIX = re.compile(r"(base_model\.model\.|module\.)*")
_NAME = r"(?:\.(?P<adapter>(?!weight$)[^.]+))?"
_ENDINGS = [
    (role, re.compile(rf"\.{ending}$"))
    for role, ending in (
        (A, rf"lora_A{_NAME}\.weight"),
        (B, rf"lora_B{_NAME}\.weight"),
        (A, rf"lora_embedding_A{_NAME}"),
        (B, rf"lora_embedding_B{_NAME}"),
        (BIAS, rf"lora_B{_NAME}\.bias"),
        (MAGNITUDE, rf"lora_magnitude_vector{_NAME}(?:\.weight)?"),
        (TOKENS, rf"trainable_tokens_delta{_NAME}"),
    )
]
_WRAPPERS = ("base_layer", "token_adapter", "modules_to_save", "original_module")


@dataclass(frozen=True)
class Part:
    """`owner` is the tensor's name for a whole tensor, and the module's for any other role.

    Each targeted parameter of one module wraps it once more; `depth` counts from the outside.
    """

    key: str
    role: str
    owner: str
    depth: int = 0
    file: str = ""
    """Its file, unless that is peft's adapter_model."""


def read_parts(keys: Iterable[str]) -> list[Part]:
    endings = {key: _ending(key) for key in keys}
    adapters = {found[1]["adapter"] for found in endings.values() if found} - {None}
    if len(adapters) > 1:
        raise BitkilnError(
            f"The file holds several adapters ({', '.join(sorted(adapters))[:200]}). "
            "Save one of them with save_pretrained, and give its folder."
        )
    parts = [_part(key, found, adapters | {"default"}) for key, found in endings.items()]
    return [part for part in parts if part.role in WHOLE or ".original_module." not in part.key]


def _ending(key: str) -> tuple[str, re.Match[str]] | None:
    return next(((role, found) for role, end in _ENDINGS if (found := end.search(key))), None)


def _part(key: str, ending: tuple[str, re.Match[str]] | None, adapters: set[str]) -> Part:
    words = _PREFIX.sub("", key[: ending[1].start()] if ending else key, count=1).split(".")
    owner = ".".join(
        word
        for before, word in zip(["", *words], words, strict=False)
        if word not in _WRAPPERS and not (before == "modules_to_save" and word in adapters)
    )
    if ending:
        return Part(key, ending[0], owner, words.count("base_layer"))
    if "original_module" in words:
        return Part(key, FROZEN, owner)
    return Part(key, TRAINED if "modules_to_save" in words else SAVED, owner)
