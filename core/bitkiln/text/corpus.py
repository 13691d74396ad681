"""Text to calibrate and measure on: ours, the user's file, or a Hub dataset."""

import json
import random
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB, limits
from bitkiln.records.recipe import clean_text
from bitkiln.records.request import Request
from bitkiln.storage.locate import open_repo
from bitkiln.storage.text_files import decode_text
from bitkiln.text.datasets import first_rows

Messages = list[dict[str, str]]
Document = str | Messages

_SUFFIXES = (".txt", ".jsonl", ".json", ".md", ".ndjson")
_TEXT_FIELDS = ("text", "content")
_CHAT_FIELDS = ("messages", "conversations")
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Corpus:
    name: str
    documents: list[Document]


def default_corpus(part: str) -> Corpus:
    """`part` is `calibration` or `measure`. The two share no text."""
    documents: list[Document] = []
    for file in sorted((files("bitkiln") / "texts" / part).iterdir(), key=lambda file: file.name):
        for text in decode_text(file.read_bytes(), file.name).strip().split("\n%%\n"):
            documents.append(_turns(text) if file.name == "chat.txt" else text.strip())
    # So that any run of windows holds every kind of text.
    random.Random(0).shuffle(documents)
    return Corpus("bitkiln's own model-written text", documents)


def _turns(text: str) -> Messages:
    pieces = re.split(r"^@(system|user|assistant)\n", text, flags=re.MULTILINE)[1:]
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": role, "content": content.strip()} for role, content in pairs]


def open_corpus(where: str, access: Access, *, uploaded: bool = False) -> Corpus:
    """A file, or else a dataset. A hosted app reads no file but the visitor's own upload."""
    path = Path(clean_text("text", where) or "").expanduser()
    if (uploaded or not access.hosted) and path.is_file():
        size = path.stat().st_size / MB
        limits().check("max_calibration_mb", size, f"{path.name} is {size:,.0f} MB")
        return _parse(path.name, decode_text(path.read_bytes(), path.name))
    if path.suffix.lower() in _SUFFIXES and "://" not in where:
        raise BitkilnError(
            "A hosted app reads no local path. Upload the text, or give a Hub dataset."
            if access.hosted
            else f"There is no file {where}. Check the path, or give a Hub dataset's id."
        )
    repo = open_repo(where, access, dataset=True)
    file, rows = first_rows(repo)
    corpus = _parse(file, rows) if isinstance(rows, str) else _from_rows(file, enumerate(rows, 1))
    return Corpus(repo.name, corpus.documents)


def _parse(name: str, text: str) -> Corpus:
    if not text.strip():
        raise BitkilnError(f"{name} is empty. Give a file with text in it.")
    if not re.search(r"\.(jsonl?|ndjson)(\.gz)?$", name.lower()):
        return Corpus(name, [text])
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        # Only at \n: splitlines would also cut at U+2028 inside a string.
        lines = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        return _from_rows(name, ((n, _row(name, n, line)) for n, line in lines))
    return _from_rows(name, enumerate(whole if isinstance(whole, list) else [whole], 1))


def _row(name: str, number: int, line: str) -> Any:
    try:
        return json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise BitkilnError(
            f"Line {number} of {name} is not valid JSON ({getattr(error, 'msg', 'too deep')}). "
            "Put one object on each line."
        ) from None


def _from_rows(name: str, rows: Iterable[tuple[int, Any]]) -> Corpus:
    documents = []
    for number, row in rows:
        if (document := _document(row)) is None:
            raise BitkilnError(
                f'Row {number} of {name} has neither "text" nor "messages" with a role and content '
                "each. Give every row one of the two."
            )
        if document:
            documents.append(document)
    if not documents:
        raise BitkilnError(f"Every row of {name} is empty. Give a file with text in it.")
    return Corpus(name, documents)


def _document(row: Any) -> Document | None:
    """Empty for an empty row; None for one that is not understood."""
    if not row or isinstance(row, str):
        return _text(row or "")
    if not isinstance(row, dict):
        return None
    for field in _CHAT_FIELDS:
        if isinstance(row.get(field), list) and row[field]:
            turns = [_turn(turn) for turn in row[field]]
            return None if None in turns else [turn for turn in turns if turn]
    for field in _TEXT_FIELDS:
        if isinstance(row.get(field), str):
            return _text(row[field])
    known = [row[field] for field in _TEXT_FIELDS + _CHAT_FIELDS if field in row]
    return "" if known and not any(known) else None


def _turn(turn: Any) -> dict[str, str] | None:
    if not isinstance(turn, dict):
        return None
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value")) or ""
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    if not isinstance(role, str) or not isinstance(content, str):
        return None
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": _text(content)}


def _text(text: str) -> str:
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return text.encode(errors="replace").decode() if text.strip() else ""


def calibration_corpus(request: Request) -> Corpus | None:
    if request.recipe.method != "calibrated":
        return None
    if not request.recipe.calibration:
        return default_corpus("calibration")
    return open_corpus(
        request.recipe.calibration, request.access, uploaded=request.calibration_uploaded
    )
