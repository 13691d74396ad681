"""Tables in Markdown that the card and the page both show."""

from collections.abc import Sequence

from bitkiln.records.markdown import code, plain, table
from bitkiln.records.plan import Kept
from bitkiln.records.quality import Quality
from bitkiln.records.units import human_bytes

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
