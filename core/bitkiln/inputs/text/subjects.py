"""What each token of the default text is about, so that a figure can be broken down."""

from typing import Any

from bitkiln.inputs.text.corpus import Corpus
from bitkiln.inputs.text.render import render

SUBJECTS = {
    "prose": "prose",
    "code": "code",
    "maths": "maths",
    "languages": "other languages",
    "chat": "chat",
}
"""The default text's files, with their names on a card."""


def subject_numbers(corpus: Corpus, tokenizer: Any) -> list[int]:
    """Each token's place in `SUBJECTS`, and -1 in a chat outside the assistant's turns.

    Empty for a user's text, and for a tokenizer that does not tell where its tokens lie.
    """
    if not (corpus.subjects and getattr(tokenizer, "is_fast", False)):
        return []
    by_character: list[int] = []
    for document, subject in zip(corpus.documents, corpus.subjects, strict=True):
        text, number = render([document], tokenizer)[0], list(SUBJECTS).index(subject)
        own, end = [number if isinstance(document, str) else -1] * len(text), 0
        for turn in () if isinstance(document, str) else document:
            if (start := text.find(turn["content"], end)) >= 0:
                end = start + len(turn["content"])
                own[start:end] = [number if turn["role"] == "assistant" else -1] * (end - start)
        by_character += [*own, -1, -1]
    whole = render(corpus.documents, tokenizer)[0]
    found = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [by_character[max(end - 1, 0)] for _, end in found.offset_mapping]
