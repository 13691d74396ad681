"""CSV and TSV files, as spreadsheets save them and people type them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from bitkiln.inputs.text.rows import KNOWN_FIELDS, Rows
from bitkiln.records.errors import BitkilnError

_SEPARATORS = "\t,;|"
_NAMED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_COLUMN_NAME = re.compile(r"[^\W\d][\w ./()#%:-]{0,39}(?<!\.)|#|")
_SAMPLE = 100
_TITLE_ROWS = 20


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: list[str]
    header_line: int
    """The header's line number, or zero if there is no header."""
    score: tuple[bool | int, ...]


def table_rows(name: str, text: str, *, cut: bool = False) -> Rows:
    """Each row by its column names. With `cut`, the text may end in the middle of a row."""
    # The limit is the whole process's, so the caller's is put back.
    before = csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        return list(_rows(name, text, cut))
    finally:
        csv.field_size_limit(before)


def _rows(name: str, text: str, cut: bool) -> Rows:
    separators = _SEPARATORS
    if named := _NAMED_SEPARATOR.match(text):
        separators, text = named[1], "\n" + text[named.end() :]
    layout = max((_layout(text, separator) for separator in separators), key=lambda x: x.score)
    header = [cell.strip() or f"column {n}" for n, cell in enumerate(layout.header, 1)]
    repeated = _names(_trimmed(layout.header))
    twice = [n for n, count in Counter(map(str.lower, header)).items() if count > 1]
    if twice:
        raise BitkilnError(f'{name} has two columns named "{twice[0]}". Rename or remove one.')
    padded = any(cell.startswith(" ") for cell in layout.header[1:])
    # A short row has empty cells.
    blank = {column: "" for column in header if column.lower() in KNOWN_FIELDS}
    line = 0
    try:
        for line, written in _lines(text, layout.separator, padded=padded):
            cells = _trimmed(written)
            if line <= layout.header_line or _names(cells) == repeated:
                continue
            if len(cells) > len(header):
                raise BitkilnError(
                    f"Line {line} of {name} has {len(cells)} cells, and the table has "
                    f"{len(header)} columns. Put text that holds {layout.separator!r} in double "
                    "quotes, and name every column."
                )
            yield line, blank | dict(zip(header, cells, strict=False))
    except csv.Error:
        if not cut:
            raise BitkilnError(
                f"The row after line {line} of {name} has a double quote that is not closed at "
                'the end of its cell. Inside a quoted cell, write each " as "".'
            ) from None


def _lines(text: str, separator: str, *, padded: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line that it starts on."""
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=padded, strict=True
    )
    start = 1
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield start, cells
        start = reader.line_num + 1


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _layout(text: str, separator: str) -> _Layout:
    """How well the first rows make a table with this separator, and which one is its header."""
    written: dict[int, list[str]] = {}
    parses = False
    with suppress(csv.Error):
        written.update(islice(_lines(text, separator), _SAMPLE))
        parses = True
    sample = [(line, _trimmed(cells)) for line, cells in written.items()]
    widths = Counter(len(cells) for _, cells in sample)
    usual = max(widths, key=lambda width: (widths[width], width), default=1)
    titled = [(line, cells) for line, cells in sample[:_TITLE_ROWS] if _may_be_header(cells)]
    known = [row for row in titled if KNOWN_FIELDS & {*_names(row[1])}]
    # A title above the header fills fewer cells than the rows below it.
    first_full = next((row for row in sample if len(row[1]) >= usual), None)
    line, header = next(iter(known), first_full if first_full and first_full in titled else (0, []))
    header = written.get(line, header)
    width = len(header) or max(widths, default=1)
    fits = parses and all(len(cells) <= width for at, cells in sample if at > line)
    even = widths[usual] > 0.8 * len(sample)
    score = (bool(known), len(header) > 1, fits, even, width)
    return _Layout(separator, header or [""] * width, line, score)


def _may_be_header(cells: list[str]) -> bool:
    names = _names(cells)
    if len(names) > 1 and KNOWN_FIELDS & {*names}:
        return not any(name[:1].isdigit() or len(name) > 60 for name in names)
    return all(_COLUMN_NAME.fullmatch(name) and len(name.split()) <= 4 for name in names)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
