"""The error that users see."""

import re

_TOKEN = re.compile(r"\bhf_(?:oauth_[\w.-]{8,}|jwt_[\w.-]{8,}|[A-Za-z0-9]{20,})")


def redact(text: str, token: str | None = None) -> str:
    """Blank `token`, and anything shaped like a Hub token."""
    if token and token.strip():
        text = text.replace(token.strip(), "[token]")
    return _TOKEN.sub("[token]", text)


class BitkilnError(Exception):
    """A refusal. The message says what is wrong and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class Interrupted(BitkilnError):
    """A failure that may pass (network, disk, token). Finished work is kept for the next try."""
