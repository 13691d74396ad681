"""BPE that marks spaces and falls back to byte tokens, as SentencePiece does."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers

from bitkiln.formats.gguf.llama_cpp.tokenizers.base import (
    Spec,
    TokenizerModel,
    described,
    pairs,
    steps_of,
    unsupported,
)

SPACE = "\u2581"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_MOST_MISSING_MERGES = 0.05


class SentencePieceBpe(TokenizerModel):
    name = "llama"
    lists_merges = False

    def entries(self, tokens: Sequence[str]) -> dict[str, Any]:
        if (prefix := _space_prefix(self.spec)) == "first":
            self.notes.append(
                "llama.cpp puts a space before every run of text, as SentencePiece does. This "
                "tokenizer leaves it out after a special token or before another space."
            )
        scores = self._scores(tokens)
        return {"pre": "default", "add_space_prefix": prefix != "never", "scores": scores}

    def is_byte(self, token: str) -> bool:
        return bool(_BYTE.fullmatch(token))

    def matches_whole(self, added: Any) -> bool:
        # Gemma lists its runs of spaces as added tokens, yet reaches them by merges.
        return added.special or SPACE not in added.content or added.content not in self.vocab

    @classmethod
    def rebuild(cls, vocab: dict[str, int], entries: Mapping[str, Any]) -> Any:
        merges = pairs(entries["merges"]) if cls.lists_merges else _merges(vocab, entries["scores"])
        backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=True, fuse_unk=True))
        prefixed = entries.get("add_space_prefix", not cls.lists_merges)
        steps = [normalizers.Prepend(SPACE)] * prefixed + [normalizers.Replace(" ", SPACE)]
        back = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.normalizer = normalizers.Sequence(steps)
        backend.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1, 0)] * prefixed)
        return backend

    def _scores(self, tokens: Sequence[str]) -> list[float]:
        """llama.cpp joins any two neighbours that spell a token, the best score first."""
        ranks: dict[str, int] = {}
        for rank, pair in enumerate(self.merges):
            ranks.setdefault("".join(pair), rank)
        vocab = self.vocab
        possible = sum(t[:n] in vocab and t[n:] in vocab for t in ranks for n in range(1, len(t)))
        if possible > (1 + _MOST_MISSING_MERGES) * len(self.merges):
            raise unsupported("it marks spaces as SentencePiece does, but merges by other rules")
        return [-float(ranks.get(token, len(self.merges))) for token in tokens]


class Gemma4Bpe(SentencePieceBpe):
    """llama.cpp follows this one's list of merges, and needs no scores."""

    name = "gemma4"
    lists_merges = True

    @classmethod
    def fits(cls, spec: Spec, architecture: str) -> bool:
        plain = architecture == "gemma4" and super().fits(spec, architecture)
        return plain and _space_prefix(spec) == "never"

    def entries(self, tokens: Sequence[str]) -> dict[str, Any]:
        return {"add_space_prefix": False, "merges": list(map(" ".join, self.merges))}


def _merges(vocab: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, the best score first."""
    ranked = sorted(vocab, key=lambda token: -scores[vocab[token]])
    halves = ((token[:n], token[n:]) for token in ranked for n in range(1, len(token)))
    return [(left, right) for left, right in halves if left in vocab and right in vocab]


def _space_prefix(spec: Spec) -> str:
    """Where a SentencePiece tokenizer puts a space before text: always, first or never."""
    prefix, marked, before_spaces = "never", False, False
    for step in steps_of(spec.get("normalizer")) + steps_of(spec.get("pre_tokenizer")):
        kind, on_spaces = step["type"], step.get("pattern") == {"String": " "}
        if kind == "Prepend" and step["prepend"] == SPACE:
            prefix = "always"
        elif kind == "Replace" and on_spaces and step["content"] == SPACE:
            marked = True
        # How transformers rebuilds a tokenizer.model, whose prefix precedes a space too.
        elif kind == "Replace" and step["pattern"] == {"Regex": f"\\A{SPACE}"}:
            before_spaces = step["content"] == 2 * SPACE
        elif kind == "Metaspace" and step["replacement"] == SPACE:
            if step.get("split", True) and any(SPACE in t[1:] for t in spec["model"]["vocab"]):
                raise unsupported("it cuts text at spaces, which its tokens span")
            scheme = step.get("prepend_scheme", "always")
            # Metaspace adds no space to text that starts with one, whatever its scheme.
            adds = scheme != "never" and step.get("add_prefix_space", True)
            always = before_spaces and scheme == "always"
            prefix, marked = ("always" if always else "first") if adds else prefix, True
        # Once spaces are marked, there are none left to split at.
        elif not (kind == "Split" and on_spaces and marked):
            raise unsupported(f"it has no rule for the step {described(step)}")
    # Gemma spells one of the byte tokens as a tab.
    bytes_known = sum(f"<0x{byte:02X}>" in spec["model"]["vocab"] for byte in range(256)) >= 255
    if not (marked and bytes_known and spec["model"].get("byte_fallback")):
        raise unsupported("it is neither byte-level BPE nor SentencePiece BPE with byte tokens")
    return prefix
