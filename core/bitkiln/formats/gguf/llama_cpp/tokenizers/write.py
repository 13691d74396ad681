"""A model's tokenizer, stop tokens and chat template as llama.cpp's metadata."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bitkiln.formats.gguf.llama_cpp.families.base import Family
from bitkiln.formats.gguf.llama_cpp.families.bert import Bert
from bitkiln.formats.gguf.llama_cpp.tokenizers import MODELS
from bitkiln.formats.gguf.llama_cpp.tokenizers.base import Spec, unsupported
from bitkiln.formats.gguf.llama_cpp.tokenizers.read import adds_first_token, token_id
from bitkiln.formats.reading.source import Model, SideFiles
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tasks import EMBEDDING
from bitkiln.storage.text_files import has_tokenizer

# llama.cpp stops at these by their text, and at the tokens in `_STOP_SLOTS`.
_KNOWN_STOPS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>"),
    "<|tool_response>",
)
_CHARACTERS = "tokenizer.ggml.precompiled_charsmap"
_STOP_SLOTS = ("eos", "eot", "eom", "fim_pad")
# Control tokens are never shown, and llama.cpp's parser of Gemma 4's replies has to see these.
_SHOWN = re.compile(
    r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>'
)
_PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    metadata: Mapping[str, Any]
    stops: Sequence[str]
    notes: Sequence[str] = ()
    """Where llama.cpp departs a little from the tokenizer."""
    strips_like_phi3: bool = False
    spec: Spec | None = None
    """The tokenizer.json that it was made from. One that a GGUF source brought has none."""

    @property
    def first_token(self) -> str:
        """The one that llama.cpp puts before every text, if any."""
        number = token_id(self.metadata, "bos")
        if number is None or not adds_first_token(self.metadata):
            return ""
        return "".join(self.metadata["tokenizer.ggml.tokens"][number : number + 1])


def vocabulary_of(source: Model, family: Family) -> Vocabulary:
    """A GGUF source's is carried over whole, unless an adapter brings another."""
    metadata, adapter = source.checkpoint.metadata, source.adapter
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    if len(tokens) == family.config.vocab_size and not (
        adapter and has_tokenizer(adapter.repo.files)
    ):
        ends = (token_id(metadata, role) for role in _STOP_SLOTS[:3])
        stops = [tokens[n] for n in dict.fromkeys(ends) if n is not None and n < len(tokens)]
        own = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
        if table := own.get(_CHARACTERS):
            own[_CHARACTERS] = bytes(byte % 256 for byte in table)
        return Vocabulary(metadata=own, stops=stops)
    made = _Converted(
        source.beside, family, chats=family.generates and source.task is not EMBEDDING
    )
    return Vocabulary(
        metadata=made.metadata,
        stops=made.stops,
        notes=made.notes,
        strips_like_phi3=made.strips_like_phi3,
        spec=made.spec,
    )


class _Converted:
    """Refuses a tokenizer that llama.cpp cannot follow."""

    def __init__(self, beside: SideFiles, family: Family, *, chats: bool) -> None:
        """A model that `chats` takes its first and last tokens from its template, if it has one."""
        self.notes: list[str] = []
        self._family, self._tokenizer = family, beside.tokenizer
        ends = (self._tokenizer.eos_token_id, self._tokenizer.sep_token_id)
        self._last = next((number for number in ends if number is not None), None)
        self._template = beside.chat_template if chats else None
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise unsupported(f"{type(self._tokenizer).__name__} splits text by code of its own")
        # transformers replaces some files' rules, but the model was trained with the file's.
        self.spec = spec = beside.json("tokenizer.json") or json.loads(
            self._tokenizer.backend_tokenizer.to_str()
        )
        fitting = next((model for model in MODELS if model.fits(spec, family.architecture)), None)
        if not fitting:
            kind = str(spec["model"].get("type"))[:40]
            raise unsupported(f"it is a {kind} model, and no BPE, WordPiece or Unigram")
        self._model = fitting(spec)
        self.tokens, self._types = self._token_table()
        self.strips_like_phi3 = self._strips_like_phi3()
        entries: dict[str, Any] = {"model": fitting.name, **self._model.entries(self.tokens)}
        self.notes += self._model.notes
        entries |= self._special_tokens(beside.json("generation_config.json"))
        if isinstance(family, Bert):
            entries["token_type_count"] = family.token_types
        entries |= {"tokens": self.tokens, "token_type": [int(kind) for kind in self._types]}
        self.metadata = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
        given = {f"{end}_token": self.tokens[entries[f"{end}_token_id"]] for end in ("bos", "eos")}
        self.metadata |= _templates(beside.chat_template.standalone(given))

    def _token_table(self) -> tuple[list[str], list[Any]]:
        """One token for each row of the embedding."""
        from gguf import TokenType

        size = self._family.config.vocab_size
        if (top := max(self._model.vocab.values(), default=0)) >= size:
            raise _too_many(top, size)
        tokens, types = [f"[PAD{number}]" for number in range(size)], [TokenType.UNUSED] * size
        for text, number in self._model.vocab.items():
            is_byte = self._model.is_byte(text)
            tokens[number] = self._model.spelled(text)
            types[number] = TokenType.BYTE if is_byte else TokenType.NORMAL
        for number, added in self._tokenizer.added_tokens_decoder.items():
            text = added.content
            if number >= size:
                self.notes.append(f"The token {text[:40]!r} has no embedding, and is left out.")
            elif self._model.matches_whole(added):
                control = added.special and not _SHOWN.fullmatch(text)
                tokens[number] = text
                types[number] = TokenType.CONTROL if control else TokenType.USER_DEFINED
        del self.notes[3:]
        if len(set(tokens)) < size:
            raise unsupported("it gives one token two numbers")
        return tokens, types

    def _strips_like_phi3(self) -> bool:
        """llama.cpp drops the spaces after added tokens only for Phi-3, which it knows by name."""
        added = self._tokenizer.added_tokens_decoder.values()
        like_phi3 = {*_PHI3_TOKENS} <= {*self.tokens} and any(token.rstrip for token in added)
        like_phi3 = like_phi3 and self._family.architecture == "phi3"
        for token in added:
            if token.lstrip or token.single_word or (token.rstrip and not like_phi3):
                self.notes.append(
                    f"The tokenizer treats the text next to tokens such as {token.content[:40]!r} "
                    "specially. llama.cpp matches them anywhere, and keeps the spaces around them."
                )
                break
        return like_phi3

    def _special_tokens(self, generation: Mapping[str, Any]) -> dict[str, Any]:
        tokenizer, size = self._tokenizer, len(self.tokens)
        whole, bare = (tokenizer("a", add_special_tokens=on).input_ids for on in (True, False))
        start = whole.index(bare[0]) if bare else len(whole)
        before, after = whole[:start], whole[start + len(bare) :]
        if len(before) > 1 or after not in ([], [self._last]):
            raise unsupported("it adds other tokens to every text than one first and one last")
        if (top := max([*whole, tokenizer.eos_token_id or 0])) >= size:
            raise _too_many(top, size)
        ids = self._stop_tokens(generation)
        # Without a BOS token, llama.cpp assumes token 11.
        firsts = (*before, tokenizer.bos_token_id, ids["eos"])
        ids["bos"] = next(number for number in firsts if number is not None and number < size)
        for role, number in (
            ("unknown", tokenizer.unk_token_id),
            ("padding", tokenizer.pad_token_id),
        ):
            if number is not None and number < size:
                ids[role] = number
        # transformers adds no token to a rendered chat, and llama.cpp would.
        if self._template:
            omits = before and self._template.starts_with(self.tokens[before[0]]) is False
            # Ollama's renderer writes Gemma 4's, and llama.cpp adds it whatever the file says.
            omits = omits or self._model.name == "gemma4"
            before, after = [] if omits else before, []
        flags = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
        if not self._family.generates and after:
            # The key is misspelt so in llama.cpp. The flag is for a second one between two texts.
            ids["seperator"] = after[0]
            flags["add_sep_token"] = tokenizer("a", "a").input_ids.count(after[0]) > 2
        return {f"{role}_token_id": number for role, number in ids.items()} | flags

    def _stop_tokens(self, generation: Mapping[str, Any]) -> dict[str, int]:
        configs = (self._family.skeleton.config, self._family.config)
        stated = [
            generation.get("eos_token_id"),
            *(getattr(c, "eos_token_id", None) for c in configs),
        ]
        listed: Any = next((found for found in stated if found is not None), [])
        numbers = [
            self._last,
            *(listed if isinstance(listed, list) else [listed]),
            self._template.end_of_turn() if self._template else None,
        ]
        stops = [n for n in dict.fromkeys(numbers) if type(n) is int and 0 <= n < len(self.tokens)]
        if not stops:
            raise BitkilnError(
                "The model names no token that ends a text, and llama.cpp needs one. "
                "Set eos_token in tokenizer_config.json."
            )
        self.stops = [self.tokens[number] for number in stops]
        stops[1:] = sorted(stops[1:], key=lambda number: self.tokens[number] in _KNOWN_STOPS)
        unknown = [n for n in stops[3:] if self.tokens[n] not in _KNOWN_STOPS]
        if lost := [self.tokens[number][:40] for number in unknown[1:6]]:
            self.notes.append(
                f"The file has no room for all stop tokens. Give llama.cpp {', '.join(lost)} as "
                "stop words."
            )
        return dict(zip(_STOP_SLOTS, stops[:3] + unknown, strict=False))


def _too_many(top: int, size: int) -> BitkilnError:
    return BitkilnError(
        f"The tokenizer has token {top:,}, and the model's embedding has only {size:,} rows. "
        "Use the tokenizer that belongs to this model, or resize its embedding."
    )


def _templates(named: dict[str, str]) -> dict[str, Any]:
    default = named.pop("default", None)
    named = {re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in named.items()}
    entries = {
        "tokenizer.chat_template": default,
        "tokenizer.chat_templates": sorted(named),
        **{f"tokenizer.chat_template.{name}": named[name] for name in sorted(named)},
    }
    return {key: value for key, value in entries.items() if value}
