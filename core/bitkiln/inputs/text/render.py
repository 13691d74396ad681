"""Joining documents into one text to tokenize, not much longer than is needed."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from bitkiln.inputs.text.turns import EXTRAS, Document, Messages, Turn, usable

_MOST_CHARACTERS = 2_000_000
_LONGEST_CHAT = 200_000
_PIECE = 20_000


def render(documents: Sequence[Document], tokenizer: Any) -> tuple[str, float]:
    """The text, and about what share of the documents it holds."""
    sample = [piece for document in documents for piece in _cut_chat(_stripped(document))]
    whole = size = _size(sample)
    if size > _MOST_CHARACTERS:
        sample = [piece for document in sample for piece in _cut_text(document)]
        sample = sample[:: size // _MOST_CHARACTERS + 1]
        # Long and short documents may alternate in step with the sampling.
        while (size := _size(sample)) > 2 * _MOST_CHARACTERS:
            sample = sample[::2]
    return "\n\n".join(_render(document, tokenizer) for document in sample), size / max(whole, 1)


def _stripped(document: Document) -> Document:
    """A last empty line, or spaces around a cell, would move every window."""
    if isinstance(document, str):
        return document.strip()
    return [turn | {"content": turn["content"].strip()} for turn in document]


def _size(documents: Sequence[Document]) -> int:
    return sum(len(str(document)) for document in documents)


def _cut_text(document: Document) -> list[Document]:
    return [*_slices(document)] if isinstance(document, str) else [document]


def _slices(text: str) -> list[str]:
    return [text[at : at + _PIECE] for at in range(0, len(text), _PIECE)]


def _cut_chat(document: Document) -> Iterator[Document]:
    """A huge chat as several short ones."""
    if isinstance(document, str) or len(str(document)) <= _LONGEST_CHAT:
        yield document
        return
    chat: Messages = []
    size = 0
    for turn in document:
        role = turn["role"][:100]
        for content in _slices(_spelled_out(turn, EXTRAS)["content"]):
            chat.append({"role": role, "content": content})
            if (size := size + len(str(chat[-1]))) >= _PIECE:
                yield chat
                chat, size = [], 0
    if chat:
        yield chat


def chat_text(turns: Messages, tokenizer: Any, **options: Any) -> str | None:
    """None where the model has no chat template that takes these turns."""
    # A template may reject a system turn, or want its content as a list of parts.
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    plain = [turn for turn in turns if turn["role"] != "system"]
    for form in (turns, parts, plain) if tokenizer.chat_template else ():
        with suppress(Exception):
            text: str = tokenizer.apply_chat_template(form, tokenize=False, **options)
            if turns[-1]["content"].strip()[:20] in text:
                return text
    return None


def _render(document: Document, tokenizer: Any) -> str:
    """Apply the chat template. Tool calls or reasoning that it omits go into the content."""
    if isinstance(document, str):
        return document
    held = [name for name in EXTRAS if any(name in turn for turn in document)]
    if held and (full := _templated(document, tokenizer)):
        held = [n for n in held if _templated(_without(document, n), tokenizer) == full]
    turns = [_spelled_out(turn, held) for turn in document]
    lines = (f"{t['role'].capitalize()}: {_spelled_out(t, EXTRAS)['content']}" for t in turns)
    return usable(_templated(turns, tokenizer) or "\n".join(lines))


def _templated(turns: Messages, tokenizer: Any) -> str | None:
    # Templates know reasoning by either name.
    named = [
        t | {"thinking": t["reasoning_content"]} if "reasoning_content" in t else t for t in turns
    ]
    tools = {"tools": turns[0]["tools"]} if "tools" in turns[0] else {}
    return chat_text(named, tokenizer, **tools)


def _without(turns: Messages, name: str) -> Messages:
    return [{key: value for key, value in turn.items() if key != name} for turn in turns]


def _spelled_out(turn: Turn, names: Sequence[str]) -> Turn:
    values = [turn[name] for name in names if name in turn] + [turn["content"]]
    texts = (
        v if isinstance(v, str) else json.dumps(v, ensure_ascii=False, default=str) for v in values
    )
    rest = {key: value for key, value in turn.items() if key not in names}
    return rest | {"content": "\n".join(filter(None, texts))}
