"""What to calibrate and measure on: our text, the user's files, or a Hub dataset."""

import gzip
import hashlib
import io
import json
import random
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from bitkiln.inputs.media.files import ARCHIVES, AUDIO, PICTURES, MediaFile, open_media
from bitkiln.inputs.text.datasets import data_file, first_text
from bitkiln.inputs.text.parquet import parquet_rows
from bitkiln.inputs.text.rows import KNOWN_FIELDS, Rows, read_rows
from bitkiln.inputs.text.tables import table_rows
from bitkiln.inputs.text.turns import Document, Messages, from_json
from bitkiln.parsing.values import clean_text
from bitkiln.records.access import Access
from bitkiln.records.command import PRIVATE_DATA
from bitkiln.records.errors import BitkilnError
from bitkiln.records.files import readable
from bitkiln.records.limits import MB, limits
from bitkiln.records.request import Request
from bitkiln.storage.locate import open_repo
from bitkiln.storage.text_files import decode_text

SUFFIXES = (".txt", ".md", ".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".gz")
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".numbers", ".docx", ".doc", ".pdf", ".arrow")
_STARTS_LIST = re.compile(r"\s*\[")
_NEXT_ITEM = re.compile(r"\s*[\[,]\s*")


@dataclass(frozen=True)
class Corpus:
    name: str
    documents: list[Document]
    fields: tuple[str, ...] = ()
    """The fields that the documents came from. Plain text has none."""
    unread: tuple[str, ...] = ()
    part: str = ""
    """`calibration` or `measure` for a default corpus. It also picks the default pictures."""
    media: tuple[MediaFile, ...] = ()
    """Pictures or recordings, in place of documents."""
    subjects: tuple[str, ...] = ()
    """Of each document of a default corpus."""
    private: bool = False
    """Whether a published output must not name it."""

    @property
    def label(self) -> str:
        """What a card or a report calls it."""
        return PRIVATE_DATA if self.private else self.name

    def files(self, kind: str) -> list[MediaFile]:
        """Its files of one kind, `pictures` or `audio`. Refuses if it has none."""
        if not (found := [file for file in self.media if file.kind == kind]):
            raise BitkilnError(
                f"This model takes {kind}, and {self.name} has none. Give a folder or a zip of "
                f"{'JPEG or PNG' if kind == 'pictures' else 'WAV, FLAC or MP3'} files."
            )
        return found

    def require_text(self) -> None:
        if self.media:
            raise BitkilnError(
                f"{self.name} holds {self.media[0].kind}, and this model takes text. Give a txt, "
                "jsonl, csv or parquet file."
            )

    @property
    def digest(self) -> str:
        media = [(hashlib.sha256(file.data).digest(), file.caption) for file in self.media]
        return hashlib.sha256(repr(media or self.documents).encode()).hexdigest()[:12]


def default_corpus(part: str) -> Corpus:
    """`part` is `calibration` or `measure`. The two share no text."""
    documents: list[tuple[Document, str]] = []
    for file in sorted(
        (files("bitkiln.inputs") / "texts" / part).iterdir(), key=lambda file: file.name
    ):
        for text in decode_text(file.read_bytes(), file.name).strip().split("\n%%\n"):
            subject = file.name.removesuffix(".txt")
            documents.append((_turns(text) if subject == "chat" else text.strip(), subject))
    # So that any run of windows holds every kind of text.
    random.Random(0).shuffle(documents)
    texts, subjects = zip(*documents, strict=True)
    return Corpus("bitkiln's own model-written text", list(texts), part=part, subjects=subjects)


def _turns(text: str) -> Messages:
    pieces = re.split(r"^@(system|user|assistant)\n", text, flags=re.MULTILINE)[1:]
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": role, "content": content.strip()} for role, content in pairs]


def open_corpus(where: str, access: Access, *, uploaded: bool = False) -> Corpus:
    """Open a corpus for a result that is not published, and so may name it."""
    return replace(_open(where, access, uploaded), private=False)


def _open(where: str, access: Access, uploaded: bool) -> Corpus:
    """A file, or else a dataset. A hosted app reads no file but the visitor's own upload."""
    path = Path(clean_text("text", where) or "").expanduser()
    if (uploaded or not access.hosted) and (path.is_file() or path.is_dir()):
        if media := open_media(path):
            name = readable(path.resolve().name if path.is_dir() else path.name)
            return Corpus(name, [], media=(*media,), private=True)
        if path.is_file():
            return replace(_read_file(path), private=True)
    if path.suffix.lower() in (*SUFFIXES, *ARCHIVES, *PICTURES, *AUDIO) and "://" not in where:
        raise BitkilnError(
            "A hosted app reads no local path. Upload the file, or give a Hub dataset."
            if access.hosted
            else f"There is no file {where}. Check the path, or give a Hub dataset's id."
        )
    repo = open_repo(where, access, dataset=True)
    file = data_file(repo)
    if file.lower().endswith(".parquet"):
        rows = parquet_rows(file, repo.files[file], partial(repo.read, file), whole=False)
        corpus = _from_rows(file, enumerate(rows, 1))
    else:
        corpus = _parse(file, *first_text(repo, file))
    return replace(corpus, name=repo.name, private=repo.restricted or bool(repo.folder))


def _read_file(path: Path) -> Corpus:
    name, size = readable(path.name), path.stat().st_size / MB
    limits().check("max_calibration_mb", size, f"{name} is {size:,.0f} MB")
    if path.suffix.lower() in _NOT_TEXT:
        raise BitkilnError(f"{name} is not a text file. Save it as CSV UTF-8, or as plain text.")
    data = path.read_bytes()
    if path.suffix.lower() == ".parquet":
        rows = parquet_rows(name, len(data), lambda at, count: data[at : at + count], whole=True)
        return _from_rows(name, enumerate(rows, 1))
    if path.suffix.lower() == ".gz":
        most = int(limits().max_calibration_mb * MB)
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(most + 1 if most else -1)
        except (OSError, EOFError, zlib.error):
            raise BitkilnError(f"{name} is not a whole gzip file. Copy it again.") from None
        limits().check("max_calibration_mb", len(data) / MB, f"{name} unpacks to too much text")
    return _parse(name, decode_text(data, name))


def _parse(name: str, text: str, cut: bool = False) -> Corpus:
    if not text.strip():
        raise BitkilnError(f"{name} is empty. Give a file with text in it.")
    kind = name.lower().removesuffix(".gz").rpartition(".")[2]
    if kind in ("csv", "tsv"):
        return _from_rows(name, table_rows(name, text, cut=cut))
    if kind in ("json", "jsonl", "ndjson"):
        return _from_rows(name, _json_rows(name, text, cut))
    return Corpus(name, [text])


def _json_rows(name: str, text: str, cut: bool) -> Rows:
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _STARTS_LIST.match(text) and not _is_json(text.lstrip().partition("\n")[0]):
            if cut:
                return enumerate(_first_items(text), 1)
            raise BitkilnError(f"{name} is not valid JSON: {error}. Correct the file.") from None
        # Only at \n: splitlines would also cut at U+2028 inside a string.
        lines = ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        return ((n, _row(name, n, line)) for n, line in lines)
    if isinstance(whole, dict) and not isinstance(whole.get("text", whole.get("content")), str):
        lists = [key for key, value in whole.items() if isinstance(value, list)]
        # The rows may be kept under one name, such as "data".
        if len(lists) == 1 and not KNOWN_FIELDS & whole.keys() - {"text"}:
            whole = whole[lists[0]]
    return enumerate(whole if isinstance(whole, list) else [whole], 1)


def _is_json(text: str) -> bool:
    return from_json(text) is not text


def _first_items(text: str) -> Iterator[Any]:
    """The complete items of a truncated JSON list."""
    decoder, at = json.JSONDecoder(), 0
    with suppress(ValueError, RecursionError):
        while separator := _NEXT_ITEM.match(text, at):
            item, at = decoder.raw_decode(text, separator.end())
            yield item


def _row(name: str, number: int, line: str) -> Any:
    try:
        return json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise BitkilnError(
            f"Line {number} of {name} is not valid JSON ({getattr(error, 'msg', 'too deep')}). "
            "Put one object on each line."
        ) from None


def _from_rows(name: str, rows: Rows) -> Corpus:
    return Corpus(name, *read_rows(name, rows))


def calibration_corpus(request: Request) -> Corpus | None:
    if not request.recipe.runs_on_text:
        return None
    if not request.recipe.calibration:
        return default_corpus("calibration")
    return _open(request.recipe.calibration, request.access, request.calibration_uploaded)
