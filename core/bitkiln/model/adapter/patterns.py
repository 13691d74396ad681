"""peft's patterns for layer names, matched in time that does not grow with their number."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import regex  # type: ignore[import-untyped, unused-ignore]

from bitkiln.records.errors import BitkilnError

MOST_EXPRESSIONS = 500
_PATTERN_SECONDS = 0.5
# A layer's name, in which a dot that is not escaped stands for any character.
_PLAIN = re.compile(r"(?P<start>\^?\.\*|\^)?(?P<name>(?:[\w.-]|\\\.)+)\$?")

Wildcards = tuple[int, ...]


class Patterns:
    """A pattern must match a name's last dotted components. The first match wins."""

    def __init__(self, patterns: Iterable[str], option: str) -> None:
        self._patterns = list(patterns)
        self._expressions: list[int] = []
        self._plain: dict[int, dict[Wildcards, dict[tuple[str, str], int]]] = {}
        self._found: dict[str, str | None] = {}
        for number, pattern in enumerate(self._patterns):
            if plain := _PLAIN.fullmatch(pattern):
                letters = re.findall(r"\\?.", plain["name"])
                wildcards = tuple(n for n, letter in enumerate(letters) if letter == ".")
                fixed = _without("".join(letter[-1] for letter in letters), wildcards)
                alike = self._plain.setdefault(len(letters), {}).setdefault(wildcards, {})
                alike.setdefault(((plain["start"] or "")[-1:], fixed), number)
            else:
                self._expressions.append(number)
        shapes = max(map(len, self._plain.values()), default=0)
        if (count := max(len(self._expressions), shapes)) > MOST_EXPRESSIONS:
            raise BitkilnError(
                f"The adapter's {option} has {count:,} regular expressions, and bitkiln takes at "
                f"most {MOST_EXPRESSIONS}. Write them as plain layer names, which have no limit."
            )

    def first(self, name: str) -> str | None:
        if name not in self._found:
            best = min(self._plain_matches(name), default=len(self._patterns))
            earlier = (self._patterns[number] for number in self._expressions if number < best)
            hits = (pattern for pattern in earlier if matches(pattern, name, tail=True))
            self._found[name] = next(hits, next(iter(self._patterns[best : best + 1]), None))
        return self._found[name]

    def _plain_matches(self, name: str) -> Iterator[int]:
        for start in range(len(name)):
            starts = ("*", "", "^") if not start else ("*", "") if name[start - 1] == "." else "*"
            for wildcards, alike in self._plain.get(len(name) - start, {}).items():
                fixed = _without(name[start:], wildcards)
                yield from (alike[kind, fixed] for kind in starts if (kind, fixed) in alike)


def _without(text: str, places: Wildcards) -> str:
    bounds = zip((-1, *places), (*places, len(text)), strict=True)
    return "".join(text[before + 1 : end] for before, end in bounds)


def matches(pattern: str, name: str, *, tail: bool) -> bool:
    try:
        return bool(_compiled(pattern, tail).fullmatch(name, timeout=_PATTERN_SECONDS))
    except (regex.error, RecursionError, TimeoutError) as error:
        cause = "takes too long to match" if isinstance(error, TimeoutError) else "is not valid"
        raise BitkilnError(
            f"The pattern {json.dumps(pattern)[:80]} in the adapter's config {cause}. "
            "Write it as a plain layer name."
        ) from None


@lru_cache(maxsize=4096)
def _compiled(pattern: str, tail: bool) -> Any:
    # `regex`, unlike `re`, takes a timeout, but it unrolls counted repeats with no bound.
    counts = regex.findall(r"\{(\d+)", pattern)
    if math.prod(max(int(count[:6]), 1) for count in counts[:64]) > 1000 or len(counts) > 64:
        raise TimeoutError
    return regex.compile(rf"(.*\.)?({pattern})" if tail else pattern)
