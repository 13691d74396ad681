"""Sizes, durations and tables as people read them, in Markdown that keeps a repo's text text."""

import re
from collections.abc import Iterable, Sequence

from bitkiln.records.plan import Kept
from bitkiln.records.quality import Quality

_MARKS = re.compile(r"[\\`*_\[\]<>|&~$@]|^[#+=-]|(?<=\w):(?=//)|(?<=www)\.")


def plain(text: object) -> str:
    return _MARKS.sub(lambda found: f"&#{ord(found[0])};", one_line(text))


def one_line(text: object) -> str:
    """Without line breaks, or the control characters that steer a terminal."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())


def code(text: object) -> str:
    """Inline code that is safe inside a table too."""
    line = one_line(text)
    return plain(line) if re.search(r"[`|<\\]", line) else f"`{line}`"


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Cells are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def human_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size * 0.9995:
            return (
                f"{count / size:.3g} {unit}"
                if count < size * 999.5
                else f"{count / size:,.0f} {unit}"
            )
    return f"{count:.0f} B"


def human_seconds(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


_NAMES_SHOWN = 4


def size_change(before: int, after: int) -> str:
    change = 1 - after / before
    words = f"{abs(change):.0%} {'smaller' if change > 0 else 'larger'}"
    return f"{human_bytes(before)} \u2192 {human_bytes(after)}" + (
        f" ({words})" if abs(change) >= 0.005 else ""
    )


def kept_table(kept: Sequence[Kept]) -> str:
    def names(row: Kept) -> str:
        more = len(row.names) - _NAMES_SHOWN
        return ", ".join(map(code, row.names[:_NAMES_SHOWN])) + f" and {more} more" * (more > 0)

    rows = [(names(row), plain(row.reason), human_bytes(row.bytes)) for row in kept]
    return table(("Not quantized", "Why", "Size"), rows)


def quality_table(quality: Quality) -> str:
    return table(("Measure", "Value"), quality.figures())
