"""Byte-level BPE. llama.cpp first splits text by one of its built-in rules, which a file names."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Regex, pre_tokenizers

from bitkiln.formats.gguf.llama_cpp.tokenizers.base import (
    Spec,
    TokenizerModel,
    described,
    steps_of,
    unsupported,
)

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = _SUFFIX, _LEAD + r"\p{L}+"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS, _PATHS = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_WHOLE: dict[str, tuple[str, ...]] = {
    name: ("|".join([*choices, r"\s*[\r\n]+|\s+(?!\S)|\s+"]),)
    for name, choices in {
        "llama-bpe": (*_WORDS, r"\p{N}{1,3}", _SIGNS),
        "dbrx": (*_WORDS, r"\p{N}{1,3}", _SIGNS),
        "qwen2": (*_WORDS, r"\p{N}", _SIGNS),
        "qwen35": (_SUFFIX, _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
        "tekken": (*_CASED, r"\p{N}", _PATHS),
        "gpt-4o": (*(f"{word}{_SUFFIX}?" for word in _CASED), r"\p{N}{1,3}", _PATHS),
    }.items()
} | {"gpt-2": (_GPT2,)}
RULES: dict[str, tuple[str, ...]] = _WHOLE | {
    "smollm": (r"\p{N}", _GPT2),
    "bloom": (" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+",),
    "deepseek-coder": (
        *(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+"),
        *("[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}"),
    ),
}
"""By rule, the patterns that it splits by, in order."""
_APPROXIMATED = ("tekken", "gpt-4o")
"""llama.cpp's own patterns for these take combining marks for punctuation."""
LOOK_UP_WORDS = ("llama-bpe", "tekken")
"""The rules that take a word from the vocabulary, if it is there, without any merges."""


class ByteLevelBpe(TokenizerModel):
    name = "gpt2"

    @classmethod
    def fits(cls, spec: Spec, architecture: str) -> bool:
        steps = steps_of(spec.get("pre_tokenizer"))
        return super().fits(spec, architecture) and any(s["type"] == "ByteLevel" for s in steps)

    def entries(self, tokens: Sequence[str]) -> dict[str, Any]:
        if (rule := _rule(self.spec)) in _APPROXIMATED:
            self.notes.append(
                f"llama.cpp's {rule} rule cuts words at combining marks, such as Hindi's "
                "vowel signs, so such text gets other tokens than from the tokenizer."
            )
        return {"pre": rule, "merges": list(map(" ".join, self.merges))}

    @classmethod
    def restore(cls, backend: Any, vocabulary: Mapping[str, Any], options: dict[str, Any]) -> None:
        if patterns := RULES.get(rule := str(vocabulary.get("pre_tokenizer_type"))):
            splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
            backend.model.ignore_merges = rule in LOOK_UP_WORDS


def _rule(spec: Spec) -> str:
    """The value of `tokenizer.ggml.pre`."""
    for step in steps_of(spec.get("normalizer")):
        # llama.cpp does not normalize to NFC, but nearly all text already is.
        if step["type"] != "NFC":
            raise unsupported(f"it first changes the text ({described(step)})")
    steps = steps_of(spec.get("pre_tokenizer"))
    if steps[-1]["type"] != "ByteLevel":
        raise unsupported("it splits text after turning it into bytes")
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    names = [name for name, rule in RULES.items() if rule == patterns]
    if not names:
        raise unsupported(
            f"it has no rule that splits by {' then '.join(patterns)[:200] or 'nothing'}"
        )
    if not spec["model"].get("ignore_merges"):
        return names[-1]
    # In gpt-4o's vocabulary, merges reach every word.
    if names[0] not in (*LOOK_UP_WORDS, "gpt-4o"):
        raise unsupported(f"its {names[0]} rule cannot look whole words up (ignore_merges)")
    return names[0]


def _patterns(step: Spec) -> tuple[str, ...]:
    if step["type"] == "ByteLevel":
        if step.get("add_prefix_space"):
            raise unsupported("it puts a space before the text (add_prefix_space)")
        return (_GPT2,) if step.get("use_regex", True) else ()
    if step["type"] == "Digits":
        return (r"\p{N}" if step["individual_digits"] else r"\p{N}+",)
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        pattern = step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")
        found, how = (pattern.replace(r"\p{N}{1}", r"\p{N}"),), (step["behavior"], step["invert"])
        # Keeping only the matches loses nothing where the pattern matches all text.
        if how[0] == "Isolated" or (how == ("Removed", True) and found in _WHOLE.values()):
            return found
    raise unsupported(f"it has no rule for the step {described(step)}")
