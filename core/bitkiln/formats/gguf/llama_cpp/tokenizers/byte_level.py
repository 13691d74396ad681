"""Byte-level BPE. llama.cpp first splits text by one of its built-in rules, which a file names."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models

from bitkiln.formats.gguf.llama_cpp.tokenizers import splitting
from bitkiln.formats.gguf.llama_cpp.tokenizers.base import (
    Spec,
    TokenizerModel,
    described,
    pairs,
    steps_of,
    unsupported,
)

_MARKS = "cuts words at combining marks, such as Hindi's vowel signs"
_APPROXIMATED = {
    **dict.fromkeys(("tekken", "gpt-4o", "kimi-k2"), _MARKS),
    "afmoe": "cuts a run of spaces before a number in two",
    "superbpe": "groups only ASCII digits",
}
_MERGES_REACH_WORDS = ("gpt-4o", "kimi-k2")
"""In these rules' vocabularies, merges give every word that a look-up would."""


class ByteLevelBpe(TokenizerModel):
    name = "gpt2"

    @classmethod
    def fits(cls, spec: Spec, architecture: str) -> bool:
        steps = steps_of(spec.get("pre_tokenizer"))
        return super().fits(spec, architecture) and any(s["type"] == "ByteLevel" for s in steps)

    def entries(self, tokens: Sequence[str]) -> dict[str, Any]:
        if (rule := _rule(self.spec)) in _APPROXIMATED:
            self.notes.append(
                f"llama.cpp's {rule} rule {_APPROXIMATED[rule]}, so such text gets other tokens "
                "than from the tokenizer."
            )
        return {"pre": rule, "merges": list(map(" ".join, self.merges))}

    def matches_whole(self, added: Any) -> bool:
        # llama.cpp prints an added token as it is spelled, and this one is spelled in bytes.
        return added.special or added.content.isascii() or added.content not in self.vocab

    @classmethod
    def rebuild(cls, vocab: dict[str, int], entries: Mapping[str, Any]) -> Any:
        rule = entries.get("pre", "default")
        merges, whole = pairs(entries["merges"]), rule in splitting.LOOK_UP_WORDS
        backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=whole))
        # The nearest rule serves for calibrating. `obstacle` refuses it for anything else.
        backend.pre_tokenizer = splitting.splitter(rule if rule in splitting.RULES else "dbrx")
        backend.decoder = decoders.ByteLevel()
        return backend

    @classmethod
    def obstacle(cls, entries: Mapping[str, Any]) -> str | None:
        if (rule := entries.get("pre", "default")) in splitting.RULES:
            return None
        return f"bitkiln does not know its rule for splitting text, {str(rule)[:40]}"

    @classmethod
    def adds_first_token(cls, entries: Mapping[str, Any]) -> bool:
        return entries.get("pre") in (*splitting.LOOK_UP_WORDS, "chameleon")


def _rule(spec: Spec) -> str:
    """The value of `tokenizer.ggml.pre`."""
    for step in steps_of(spec.get("normalizer")):
        # llama.cpp does not normalize to NFC, but nearly all text already is.
        if step["type"] != "NFC":
            raise unsupported(f"it first changes the text ({described(step)})")
    steps = steps_of(spec["pre_tokenizer"])
    if any(step.get("add_prefix_space") for step in steps):
        raise unsupported("it puts a space before the text (add_prefix_space)")
    if not (names := splitting.rules_like(spec["pre_tokenizer"])):
        how = " then ".join(map(described, steps))[:200]
        raise unsupported(f"bitkiln knows no rule of llama.cpp that splits by {how}")
    if not spec["model"].get("ignore_merges"):
        return names[0]
    if names[-1] not in (*splitting.LOOK_UP_WORDS, *_MERGES_REACH_WORDS):
        raise unsupported(f"its {names[-1]} rule cannot look whole words up (ignore_merges)")
    return names[-1]
