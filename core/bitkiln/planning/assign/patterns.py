"""Matching many `--keep` patterns against many names, without trying every pair."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

_CHOICE = re.compile(r"\[!?+.[^]]*\]")


class NamePatterns:
    """A pattern is a glob that matches whole dotted parts of a name, anywhere in it."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._with_part: dict[str, set[str]] = defaultdict(set)
        for name in self._names:
            for part in name.split("."):
                self._with_part[part].add(name)
        self._with_text: dict[str, set[str]] = {}
        self._first: dict[str, tuple[int, str]] = {}
        self._unmatched = set(self._names)

    def add(self, pattern: str) -> bool:
        """Whether it matches any name."""
        glob = f"*.{pattern.strip('.')}.*"
        rarest, *others = sorted([self._names, *self._required(glob)], key=len)
        candidates = rarest.intersection(*others)
        new = [name for name in candidates & self._unmatched if fnmatchcase(f".{name}.", glob)]
        self._first |= dict.fromkeys(new, (len(self._first), pattern))
        self._unmatched.difference_update(new)
        return bool(new) or any(fnmatchcase(f".{name}.", glob) for name in candidates)

    def first_match(self, *names: str) -> str | None:
        """The earliest pattern that matches one of these."""
        found = [self._first[name] for name in names if name in self._first]
        return min(found)[1] if found else None

    def _required(self, glob: str) -> Iterable[set[str]]:
        """For each run of plain letters in the glob, the names that have it."""
        for part in _CHOICE.sub("?", glob).split("."):
            if len(texts := re.split(r"[*?]", part)) == 1:
                yield self._with_part.get(part, set())
            else:
                yield from map(self._containing, filter(None, texts))

    def _containing(self, text: str) -> set[str]:
        if text not in self._with_text:
            having = (names for part, names in self._with_part.items() if text in part)
            self._with_text[text] = set().union(*having)
        return self._with_text[text]
