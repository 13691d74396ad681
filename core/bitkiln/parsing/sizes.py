"""Numbers of bytes, as people type them."""

import re

from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"(\d+(?:\.\d*|,\d\d?)?|\.\d+)\s*(?:([kmgt])(i?))?(?:b|bytes)?")
_THOUSANDS = re.compile(r"(?<=\d)[,_](?=\d{3}(?!\d))")
_BETWEEN = re.compile(r"\s*[,;]\s*|\s+(?=[\d.])")
_LARGEST_BYTES = 10**14
# A bare number below this is more likely gigabytes with the unit left out.
_FEWEST_BARE_BYTES = 10_000
_MOST_SIZES = 8


def parse_bytes(text: str, bare_unit: str = "") -> int | None:
    """GB is 10^9 and GiB 2^30. None for what is no size."""
    if not (found := _SIZE.fullmatch(text.lower())):
        return None
    number, unit, binary = found.groups()
    power = _UNITS.get(unit or bare_unit, 0)
    size = round(float(number.replace(",", ".")) * (1024 if binary else 1000) ** power)
    return size if 1 <= size <= _LARGEST_BYTES else None


def size_list(value: object) -> list[int]:
    """From a number of bytes, a text with one or more sizes, or a list of those."""
    items = value if isinstance(value, list | tuple) else [value]
    texts = (_THOUSANDS.sub("", str(item)[:200]) for item in items if item is not None)
    words = [word for text in texts for word in _BETWEEN.split(text.strip("\"' \t\n")) if word]
    sizes = []
    for word in words:
        size = parse_bytes(word)
        if not size or (size < _FEWEST_BARE_BYTES and not word[-1].isalpha()):
            raise BitkilnError(
                Option("size"),
                f" cannot be {word[:80]!r}. Give each size its unit and a decimal point, as in "
                "4.5GB or 700MB,1GiB, or give a whole number of bytes.",
            )
        sizes.append(size)
    if len(sizes := list(dict.fromkeys(sizes))) > _MOST_SIZES:
        raise BitkilnError(Option("size"), f" takes at most {_MOST_SIZES} sizes. Give fewer.")
    return sizes


def size_text(size: int) -> str:
    """The shortest exact spelling."""
    texts = [f"{size / 1000**power:g}{unit.upper()}B" for unit, power in _UNITS.items()]
    exact = (text for text in reversed(texts) if text[0] != "0" and parse_bytes(text) == size)
    return next(exact, f"{size}B")
