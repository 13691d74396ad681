"""Rewriting bitkiln's section of a card, and keeping everything that its owner wrote.

The closing mark lists a checksum for each paragraph and metadata entry that bitkiln wrote. Anything
else is the owner's, even inside the section.
"""

import re
import zlib
from collections.abc import Iterable

_START = "<!-- bitkiln: start. A later job rewrites this section, and keeps your own text. -->"
_SECTION = re.compile(
    r"^<!-- bitkiln: start[^\n]*-->$(.*?)^<!-- bitkiln: end([ 0-9a-f]*)-->$",
    re.DOTALL | re.MULTILINE,
)
_MARK = re.compile(r"^<!-- bitkiln: (start|end)[^\n]*-->$\n?", re.MULTILINE)
_HEADER = re.compile(r"(\s*---[ \t]*\n)(.*?)(^---[ \t]*$\n?)", re.DOTALL | re.MULTILINE)
# Lines up to an empty one, where a fenced block counts as one line.
_PARAGRAPH = re.compile(r"(?:^(`{3,}).*\n(?s:.*?)^\1$\n?|^.*\S.*\n?)+", re.MULTILINE)
_ENTRY_START = re.compile(r"^(?=[^\s-])", re.MULTILINE)
_TAGS = "tags:\n"
_FROM_BITKILN = "with no code from bitkiln"


def without_marks(text: str) -> str:
    """Strip bitkiln's marks from a source's card, which may be an earlier output's."""
    return _MARK.sub("", text)


def merged(header: str, body: str, existing: bytes = b"", outdated: Iterable[str] = ()) -> bytes:
    """The card with this YAML header and body, in place of the one that is there.

    `outdated` are the lines that bitkiln put into the header of a card without marks.
    """
    encoding = "utf-16" if existing[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    old = existing.decode(encoding, "surrogateescape")
    line_end, old = "\r\n" if "\r\n" in old else "\n", old.replace("\r\n", "\n")
    found = _HEADER.match(old)
    opening, old_header, closing = found.groups() if found else ("---\n", "", "---")
    text, entries = old[found.end() :] if found else f"\n{old}", _entries(header)
    ours = [*_paragraphs(body), *entries, *map(_key, entries), *_tags(entries)]
    sums = " ".join(dict.fromkeys(map(_checksum, ours)))
    section = f"{_START}\n\n{body.strip()}\n\n<!-- bitkiln: end {sums} -->"
    if marked := _SECTION.search(text):
        written = set(marked[2].split())
        edits = [own for own in _paragraphs(marked[1]) if _checksum(own) not in written]
        text = text[: marked.start()] + "\n\n".join([section, *edits]) + text[marked.end() :]
    else:
        text, written = _with_section(text, section), set(map(_checksum, outdated))
    header = "".join(_merged_entries(_entries(old_header), entries, written))
    card = f"{opening}{header}{closing.rstrip()}\n{text}"
    return card.replace("\n", line_end).encode("utf-8", "surrogateescape")


def overridden(header: str, card: bytes) -> list[str]:
    """The keys of `header`, other than tags, that the merged card changes or lacks."""
    found = _HEADER.match(card.decode(errors="replace").replace("\r\n", "\n"))
    there = {entry.strip() for entry in _entries(found[2] if found else "")}
    entries = (entry for entry in _entries(header) if not entry.startswith(_TAGS))
    return [entry.partition(":")[0] for entry in entries if entry.strip() not in there]


def _with_section(text: str, section: str) -> str:
    # An unpaired mark would later be paired with a new one.
    text = without_marks(text)
    if _FROM_BITKILN in text:
        return f"\n{section}\n\n# The earlier card\n{text}"
    gap = "" if not text.strip() else "\n" if text.endswith("\n") else "\n\n"
    return f"{text}{gap}{section}\n"


def _merged_entries(old: list[str], new: list[str], written: set[str]) -> Iterable[str]:
    """Merge the metadata, keeping the owner's additions, changes and removals."""
    fresh = {_key(entry): entry for entry in new}
    for entry in old:
        own = fresh.pop(_key(entry), "")
        if _checksum(entry) in written:
            yield own
        elif entry.startswith(f"{_TAGS}- "):
            tags, lines = _tags(new), _tags([entry])
            stays = [line for line in lines if line in tags or _checksum(line) not in written]
            added = [tag for tag in tags if tag not in lines and _checksum(tag) not in written]
            yield _TAGS + "\n".join([*stays, *added, ""])
        else:
            yield entry
    yield from (entry for key, entry in fresh.items() if _checksum(key) not in written)


def _paragraphs(text: str) -> list[str]:
    return [found[0].rstrip("\n") for found in _PARAGRAPH.finditer(text)]


def _entries(header: str) -> list[str]:
    """Each top-level key with its value's lines, and each comment line."""
    return list(filter(None, _ENTRY_START.split(header)))


def _key(entry: str) -> str:
    return "key " + entry.partition(":")[0].strip("'\" ")


def _tags(entries: list[str]) -> list[str]:
    return [line for entry in entries if entry.startswith(_TAGS) for line in entry.splitlines()[1:]]


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.strip().encode('utf-8', 'surrogateescape')):08x}"
