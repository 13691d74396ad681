"""The tokenizer and generation files of a llama.cpp model, from its metadata."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, processors
from transformers import PreTrainedTokenizerFast

from bitkiln.formats.gguf.llama_cpp.sampling import SAMPLING
from bitkiln.formats.gguf.llama_cpp.tokenizers import MODELS
from bitkiln.formats.gguf.llama_cpp.tokenizers.base import TokenizerModel
from bitkiln.records.advice import Use
from bitkiln.records.errors import BitkilnError

Metadata = Mapping[str, Any]

_SPECIAL = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep"}
_WHOLE = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)


def side_files(metadata: Metadata) -> dict[str, bytes]:
    """Empty for a file whose vocabulary is absent, or cannot be rebuilt."""
    with suppress(BitkilnError), tempfile.TemporaryDirectory() as folder:
        tokenizer_of(metadata).save_pretrained(folder)
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        saved = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        generation = json.dumps(_generation(metadata), indent=2)
        return saved | {"generation_config.json": generation.encode()}
    return {}


def token_id(metadata: Metadata, role: str) -> int | None:
    token = metadata.get(f"tokenizer.ggml.{role}_token_id")
    return token if type(token) is int else None


def adds_first_token(metadata: Metadata) -> bool:
    entries = _within(metadata, "tokenizer.ggml.")
    usual = any(m.adds_first_token(entries) for m in MODELS if m.name == entries.get("model"))
    return bool(entries.get("add_bos_token", usual))


def templates_of(metadata: Metadata) -> dict[str, str]:
    found = _within(metadata, "tokenizer.chat_template.")
    found["default"] = metadata.get("tokenizer.chat_template")
    return {n: text for n, text in found.items() if n.isidentifier() and isinstance(text, str)}


def tokenizer_of(metadata: Metadata) -> PreTrainedTokenizerFast:
    entries = _within(metadata, "tokenizer.ggml.")
    model, templates = _model(entries), templates_of(metadata)
    try:
        tokens = entries["tokens"]
        roles = {f"{ours}_token": token_id(metadata, theirs) for theirs, ours in _SPECIAL.items()}
        named = {role: tokens[n] for role, n in roles.items() if n is not None and n < len(tokens)}
        backend = _backend(model, entries)
        first = adds_first_token(metadata)
        if model.name == "bert":
            named["eos_token"], entries["add_eos_token"] = named["sep_token"], True
        twice = bool(entries.get("add_sep_token")) and model.name != "bert"
        ends = (("bos_token", first), ("eos_token", entries.get("add_eos_token")))
        _add_ends(backend, (named.get(role) if added else None for role, added in ends), twice)
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=templates if templates.keys() - {"default"} else templates.get("default"),
            **named,
        )
    # The tokenizers library raises plain exceptions.
    except Exception as error:
        raise _cannot_hold(f"it does not load ({str(error)[:200]})") from None


def check_restorable(metadata: Metadata) -> None:
    """Refuse a vocabulary that a tokenizer's own files would not hold whole."""
    entries = _within(metadata, "tokenizer.ggml.")
    if not entries.get("tokens"):
        return
    if problem := _model(entries).obstacle(entries):
        raise _cannot_hold(problem)
    numbers = tokenizer_of(metadata).get_vocab()
    for number, (token, kind) in enumerate(_typed(entries)):
        if kind != TokenType.UNUSED and numbers.get(token) != number:
            raise _cannot_hold(f"it gives the token {token[:40]!r} two numbers")


def _within(metadata: Metadata, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def _model(entries: Metadata) -> type[TokenizerModel]:
    if not (found := [model for model in MODELS if model.name == entries.get("model")]):
        raise _cannot_hold(f"bitkiln does not read its kind, {str(entries.get('model'))[:40]}")
    return found[0]


def _typed(entries: Metadata) -> list[tuple[str, int]]:
    """The tokens, without those that only fill the embedding's last rows."""
    tokens = entries["tokens"]
    kinds = entries.get("token_type") or [TokenType.NORMAL] * len(tokens)
    plain = _model(entries).unspelled
    typed = [(t if k in _WHOLE else plain(t), k) for t, k in zip(tokens, kinds, strict=False)]
    while typed and typed[-1][1] == TokenType.UNUSED:
        typed.pop()
    return typed


def _backend(model: type[TokenizerModel], entries: Metadata) -> Any:
    typed = _typed(entries)
    backend = model.rebuild({token: number for number, (token, _) in enumerate(typed)}, entries)
    backend.add_tokens(
        [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in typed
            if kind in _WHOLE
        ]
    )
    return backend


def _add_ends(backend: Any, added: Iterable[str | None], twice: bool) -> None:
    """The last token also parts two texts, in some models `twice`."""
    first, last = added
    ends = {name: token for name, token in (("first", first), ("last", last)) if token}
    single = ["first"] * bool(first) + ["$A"] + ["last"] * bool(last)
    pair = single + ["last"] * (twice and bool(last)) + ["$B"] + ["last"] * bool(last)
    listed = [{"id": n, "ids": [backend.token_to_id(t)], "tokens": [t]} for n, t in ends.items()]
    backend.post_processor = processors.TemplateProcessing(
        single=single, pair=pair, special_tokens=listed
    )


def _cannot_hold(problem: str) -> BitkilnError:
    return BitkilnError(
        f"This GGUF file's tokenizer cannot be rebuilt for another format: {problem}. "
        "Start from the model's original, or to stay with GGUF ",
        Use("type", "q4_k_m"),
        ".",
    )


def _generation(metadata: Metadata) -> dict[str, object]:
    """A chat model also stops at the end of its turn."""
    ends = (token_id(metadata, role) for role in ("eos", "eot", "eom"))
    sampling = _within(metadata, "general.sampling.")
    stated = {name: sampling[key] for name, (key, _) in SAMPLING.items() if key in sampling}
    return {
        "bos_token_id": token_id(metadata, "bos"),
        "eos_token_id": list(dict.fromkeys(end for end in ends if end is not None)) or None,
        "pad_token_id": token_id(metadata, "padding"),
        **({"do_sample": True, **stated} if stated else {}),
    }
