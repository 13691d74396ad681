"""Escaping untrusted text for Markdown."""

import re
from collections.abc import Iterable, Sequence

_MARKS = re.compile(r"[\\`*_\[\]<>|&~$@]|^[#+=-]|(?<=\w):(?=//)|(?<=www)\.")


def plain(text: object) -> str:
    return _MARKS.sub(lambda found: f"&#{ord(found[0])};", one_line(text))


def one_line(text: object) -> str:
    """The text without line breaks or terminal control characters."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())


def code(text: object) -> str:
    """Inline code that is safe inside a table too."""
    line = one_line(text)
    return plain(line) if re.search(r"[`|<\\]", line) else f"`{line}`"


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table. The caller escapes its cells."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
