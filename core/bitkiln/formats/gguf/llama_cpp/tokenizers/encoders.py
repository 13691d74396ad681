"""The tokenizers of encoders: WordPiece and Unigram."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from bitkiln.formats.gguf.llama_cpp.tokenizers.base import (
    Spec,
    TokenizerModel,
    described,
    steps_of,
    unsupported,
)
from bitkiln.formats.gguf.llama_cpp.tokenizers.sentencepiece import SPACE

_INSIDE = "##"


class WordPiece(TokenizerModel):
    """llama.cpp marks the pieces that start a word, and transformers those that do not."""

    name = "bert"

    @classmethod
    def fits(cls, spec: Spec, architecture: str) -> bool:
        return bool(spec["model"].get("continuing_subword_prefix") == _INSIDE)

    def entries(self, tokens: Sequence[str]) -> dict[str, Any]:
        steps = steps_of(self.spec.get("normalizer")) + steps_of(self.spec.get("pre_tokenizer"))
        if [step["type"] for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
            raise unsupported(f"it prepares text by {' then '.join(map(described, steps))[:200]}")
        if not steps[0]["lowercase"] or steps[0]["strip_accents"] is False:
            raise unsupported("it keeps capitals or accents, and llama.cpp drops both")
        self.notes.append(
            "llama.cpp keeps only the first letter of a Korean syllable, and keeps an accent that "
            "is typed apart from its letter. Such text gets other tokens than from the tokenizer."
        )
        return {"pre": "default"}

    def spelled(self, token: str) -> str:
        return token.removeprefix(_INSIDE) if token[2:] and token[:2] == _INSIDE else SPACE + token

    @classmethod
    def unspelled(cls, token: str) -> str:
        return token[1:] if token[1:] and token[0] == SPACE else _INSIDE + token

    @classmethod
    def rebuild(cls, vocab: dict[str, int], entries: Mapping[str, Any]) -> Any:
        unknown = entries["tokens"][entries["unknown_token_id"]]
        backend = Tokenizer(models.WordPiece(vocab, unk_token=unknown))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        return backend


class Unigram(TokenizerModel):
    name = "t5"

    def __init__(self, spec: Spec) -> None:
        self._scores = dict(map(tuple, spec["model"]["vocab"]))
        numbers = {token: number for number, (token, _) in enumerate(spec["model"]["vocab"])}
        super().__init__({**spec, "model": {"vocab": numbers}})

    @classmethod
    def fits(cls, spec: Spec, architecture: str) -> bool:
        return isinstance(spec["model"].get("vocab"), list)

    def entries(self, tokens: Sequence[str]) -> dict[str, Any]:
        steps = steps_of(self.spec.get("normalizer")) + steps_of(self.spec.get("pre_tokenizer"))
        entries = {"pre": "default", "add_space_prefix": False, "remove_extra_whitespaces": False}
        for step in steps:
            if step["type"] == "Precompiled":
                table = base64.b64decode(step["precompiled_charsmap"] or "")
                entries |= {"precompiled_charsmap": table} if table else {}
            elif step["type"] == "Metaspace":
                entries["add_space_prefix"] = step.get("prepend_scheme") != "never"
            elif step["type"] in ("WhitespaceSplit", "Strip") or " {2,}" in described(step):
                entries["remove_extra_whitespaces"] = True
            else:
                raise unsupported(f"it has no rule for the step {described(step)}")
        splits = any(step["type"] == "WhitespaceSplit" for step in steps)
        if splits and "precompiled_charsmap" not in entries:
            raise unsupported("it splits at tabs and line breaks, and llama.cpp only at spaces")
        least = min(self._scores.values())
        return entries | {"scores": [float(self._scores.get(token, least)) for token in tokens]}

    @classmethod
    def rebuild(cls, vocab: dict[str, int], entries: Mapping[str, Any]) -> Any:
        scored = list(zip(entries["tokens"], entries["scores"], strict=True))
        backend = Tokenizer(
            models.Unigram(scored[: 1 + max(vocab.values())], entries["unknown_token_id"])
        )
        steps: list[Any] = []
        if table := entries.get("precompiled_charsmap"):
            steps.append(normalizers.Precompiled(bytes(own % 256 for own in table)))
        if entries.get("remove_extra_whitespaces"):
            steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
        scheme = "always" if entries.get("add_space_prefix") else "never"
        backend.normalizer = normalizers.Sequence(steps)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
        return backend
