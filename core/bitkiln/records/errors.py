"""The error that users see."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from bitkiln.records.advice import PYTHON, Message, Option

OUT_OF_GPU_MEMORY = "The GPU's memory ran out."
_TOKEN = re.compile(r"\bhf_(?:oauth_[\w.-]{8,}|jwt_[\w.-]{8,}|[A-Za-z0-9]{20,})")


def redact(text: str, token: str | None = None) -> str:
    """Blank `token`, and anything shaped like a Hub token."""
    if token and token.strip():
        text = text.replace(token.strip(), "[token]")
    return _TOKEN.sub("[token]", text)


class BitkilnError(Exception):
    """A refusal. The message says what is wrong and what to do.

    `message` keeps the options that it names as data, and `about` is the one to look at first.
    """

    def __init__(self, *parts: str | Option, about: str | None = None) -> None:
        self.message = redacted(Message(*parts))
        named = (part.name for part in self.message.parts if isinstance(part, Option))
        self.about = about or next(named, None)
        super().__init__(PYTHON(self.message))


def redacted(message: Message, token: str | None = None) -> Message:
    def clean(part: str | Option) -> str | Option:
        if isinstance(part, str):
            return redact(part, token)
        value = part.value
        return type(part)(part.name, redact(value, token)) if isinstance(value, str) else part

    return Message(*map(clean, message.parts))


@contextmanager
def concerning(option: str) -> Iterator[None]:
    """Attribute refusals raised in this block to the option, unless they name another."""
    try:
        yield
    except BitkilnError as error:
        error.about = error.about or option
        raise


class SeveralModels(BitkilnError):
    """A repo or folder holds more than one."""

    choices: tuple[str, ...] = ()
    """How to give each of them."""


class Interrupted(BitkilnError):
    """A failure that may pass (network, disk, token). Finished work is kept for the next try."""


class GpuFailed(Exception):
    """The GPU could not do a stage, and the CPU may go on with it. The message says why."""


class PastLimit(Interrupted):
    """The output measured worse than `max_kl` allows, and was not published."""
