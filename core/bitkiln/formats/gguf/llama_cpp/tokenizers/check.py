"""Holding a written tokenizer and template against the source's, as llama.cpp would read them."""

import json

from tokenizers import Tokenizer

from bitkiln.formats.base import failed
from bitkiln.formats.gguf.llama_cpp.tokenizers.base import Spec
from bitkiln.formats.gguf.llama_cpp.tokenizers.read import Metadata, tokenizer_of
from bitkiln.formats.reading.source import SideFiles
from bitkiln.model.chat_template import ChatTemplate

# None starts with a space or has a combining mark, where the notes name known differences.
_TEXTS = (
    "We'll hold 1,240 degrees (cone 7) until 18:30 -- don't OPEN it!!!",
    "def fire(kiln):\n\tfor shelf in kiln:\r\n        weigh(shelf, 1234567)\n\n\nreturn  0.5e-3",
    "Grüße aus Köln, привет, 窯の温度は高い。 가마 🔥 https://example.org/a_b?c=d",
)
_TURNS = [
    {"role": role, "content": text}
    for role, text in zip(("user", "assistant", "user"), _TEXTS, strict=True)
]
_CHATS = (_TURNS[:1], _TURNS, [{"role": "system", "content": "Be brief."}, *_TURNS])
_ANY_DAY = {f"%{letter}": "1" for letter in "YmdbBHMS"}


def check_tokenizer(metadata: Metadata, beside: SideFiles, spec: Spec) -> None:
    """`spec` is the tokenizer.json that the metadata was made from."""
    written = tokenizer_of(metadata)
    source = Tokenizer.from_str(json.dumps({**spec, "truncation": None, "padding": None}))
    for text in _TEXTS:
        wanted = source.encode(text, add_special_tokens=False).ids
        if written(text, add_special_tokens=False).input_ids != wanted:
            raise failed(f"its tokenizer reads {text[:20]!r} otherwise than the source's")
    # llama.cpp gives a template these two tokens, and no others.
    written.unk_token = written.pad_token = None
    template = ChatTemplate(written)
    for chat in _CHATS:
        if template.render(chat, _ANY_DAY) != beside.chat_template.render(chat, _ANY_DAY):
            raise failed("its chat template gives another prompt than the source's")
