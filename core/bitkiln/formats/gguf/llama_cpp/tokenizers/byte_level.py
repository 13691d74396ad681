"""Which of llama.cpp's built-in rules cuts text as a tokenizer does, before any merges."""

from collections.abc import Mapping
from typing import Any

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from bitkiln.records.errors import BitkilnError

Spec = Mapping[str, Any]
"""A tokenizer.json, or a part of one."""

SPACE = "\u2581"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WHOLE = {
    name: (GGUF_PRE_TOKENIZER_SPLITS[name],)
    for name in ("llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o")
} | {"gpt-2": (_GPT2,)}
RULES: dict[str, tuple[str, ...]] = _WHOLE | {
    "smollm": (r"\p{N}", _GPT2),
    "bloom": (" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+",),
    "deepseek-coder": (
        *(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+"),
        *("[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}"),
    ),
}
"""The patterns that each applies in turn."""
APPROXIMATED = ("tekken", "gpt-4o")
"""llama.cpp's own patterns for these take combining marks for punctuation."""
LOOK_UP_WORDS = ("llama-bpe", "tekken")
"""The rules that take a word from the vocabulary, if it is there, without any merges."""


def unsupported(problem: str) -> BitkilnError:
    return BitkilnError(
        f"llama.cpp would not read text as this model's tokenizer does: {problem}. "
        "Use a type that keeps the tokenizer's own files, such as w4a16 or nf4."
    )


def is_byte_level(spec: Spec) -> bool:
    return any(step["type"] == "ByteLevel" for step in _steps(spec.get("pre_tokenizer")))


def byte_level_rule(spec: Spec) -> str:
    """The value of `tokenizer.ggml.pre`."""
    for step in _steps(spec.get("normalizer")):
        # llama.cpp composes no accents. Nearly all text arrives composed.
        if step["type"] != "NFC":
            raise unsupported(f"it first changes the text ({_described(step)})")
    steps = _steps(spec.get("pre_tokenizer"))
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


def space_prefix(spec: Spec) -> str:
    """Where a SentencePiece tokenizer puts a space before text: always, first or never."""
    prefix, marked = "never", False
    for step in _steps(spec.get("normalizer")) + _steps(spec.get("pre_tokenizer")):
        kind, on_spaces = step["type"], step.get("pattern") == {"String": " "}
        if kind == "Prepend" and step["prepend"] == SPACE:
            prefix = "always"
        elif kind == "Replace" and on_spaces and step["content"] == SPACE:
            marked = True
        elif kind == "Metaspace" and step["replacement"] == SPACE:
            if step.get("split", True) and any(SPACE in t[1:] for t in spec["model"]["vocab"]):
                raise unsupported("it cuts text at spaces, which its tokens span")
            scheme = step.get("prepend_scheme", "always")
            # Metaspace adds no space to text that starts with one, whatever its scheme.
            adds = scheme != "never" and step.get("add_prefix_space", True)
            prefix, marked = "first" if adds else prefix, True
        # Once spaces are marked, there are none left to split at.
        elif not (kind == "Split" and on_spaces and marked):
            raise unsupported(f"it has no rule for the step {_described(step)}")
    # Gemma spells one of the byte tokens as a tab.
    bytes_known = sum(f"<0x{byte:02X}>" in spec["model"]["vocab"] for byte in range(256)) >= 255
    if not (marked and bytes_known and spec["model"].get("byte_fallback")):
        raise unsupported("it is neither byte-level BPE nor SentencePiece BPE with byte tokens")
    return prefix


def _steps(part: Spec | None) -> list[Spec]:
    if part and part["type"] == "Sequence":
        inner = part.get("pretokenizers") or part.get("normalizers") or []
        return [step for item in inner for step in _steps(item)]
    return [part] if part else []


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
    raise unsupported(f"it has no rule for the step {_described(step)}")


def _described(step: Spec) -> str:
    return " ".join(str(step[key]) for key in ("type", "behavior") if key in step)[:80]
