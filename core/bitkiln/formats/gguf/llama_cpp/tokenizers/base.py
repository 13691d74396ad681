"""What llama.cpp's tokenizer models share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from bitkiln.records.errors import BitkilnError

Spec = Mapping[str, Any]
"""A tokenizer.json, or a part of one."""


class TokenizerModel(ABC):
    """Refuses a tokenizer that llama.cpp cannot follow. `notes` has the small differences."""

    name: str

    def __init__(self, spec: Spec) -> None:
        self.spec, self.notes = spec, list[str]()
        self.vocab: Mapping[str, int] = spec["model"]["vocab"]
        self.merges = pairs(spec["model"].get("merges", ()))

    @classmethod
    def fits(cls, spec: Spec, architecture: str) -> bool:
        model = spec["model"]
        affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        return model.get("type", "BPE") == "BPE" and "merges" in model and not affixes

    @abstractmethod
    def entries(self, tokens: Sequence[str]) -> dict[str, Any]:
        """Its own metadata, without the prefix `tokenizer.ggml.`."""

    def spelled(self, token: str) -> str:
        """A plain token as the file has it."""
        return token

    @classmethod
    def unspelled(cls, token: str) -> str:
        return token

    def is_byte(self, token: str) -> bool:
        """Whether the token stands for one byte of text that no other token covers."""
        return False

    def matches_whole(self, added: Any) -> bool:
        """Whether llama.cpp must look for this added token before it merges anything."""
        return True

    @classmethod
    @abstractmethod
    def rebuild(cls, vocab: dict[str, int], entries: Mapping[str, Any]) -> Any:
        """A `tokenizers.Tokenizer` that reads text as llama.cpp does, without added tokens."""

    @classmethod
    def obstacle(cls, entries: Mapping[str, Any]) -> str | None:
        """Why `rebuild` is only near a file's tokenizer."""
        return None

    @classmethod
    def adds_first_token(cls, entries: Mapping[str, Any]) -> bool:
        """What llama.cpp does where a file does not say."""
        return True


def pairs(merges: Sequence[Any]) -> list[tuple[str, str]]:
    split = (merge.split(" ", 1) if isinstance(merge, str) else merge for merge in merges)
    return [(left, right) for left, right in split]


def unsupported(problem: str) -> BitkilnError:
    return BitkilnError(
        f"llama.cpp would not read text as this model's tokenizer does: {problem}. "
        "Use a type that keeps the tokenizer's own files, such as w4a16 or nf4."
    )


def steps_of(part: Spec | None) -> list[Spec]:
    """A normalizer or a pre-tokenizer as a flat list."""
    if part and part["type"] == "Sequence":
        inner = part.get("pretokenizers") or part.get("normalizers") or []
        return [step for item in inner for step in steps_of(item)]
    return [part] if part else []


def described(step: Spec) -> str:
    words = [step[key] for key in ("type", "behavior") if key in step]
    return " ".join(map(str, [*words, *step.get("pattern", {}).values()]))[:80]
