"""Finding a user's pictures and recordings in a folder, an archive or one file."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from bitkiln.records.errors import BitkilnError
from bitkiln.records.files import readable
from bitkiln.records.limits import MB, limits
from bitkiln.storage.text_files import decode_text

T = TypeVar("T")

PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
AUDIO = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MOST_FILES = 64

_KINDS = {
    **dict.fromkeys((*PICTURES, ".heic", ".heif"), "pictures"),
    **dict.fromkeys((*AUDIO, ".m4a", ".aac", ".wma"), "audio"),
}
_DATA = (".txt", ".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".gz")
_ABOUT_FILES = ("metadata", "labels", "captions", "transcripts", "readme", "license")
_MOST_ENTRIES = 2_000_000
_LARGEST_TAR = 20_000 * MB

_Entries = Mapping[str, tuple[int, Callable[[], bytes]]]
"""By name, each file's size and a way to read it."""


@dataclass(frozen=True)
class MediaFile:
    name: str
    kind: str
    """`pictures` or `audio`."""
    data: bytes = field(repr=False)
    caption: str = ""
    """From the text file of the same name."""


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, evenly spaced."""
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def open_media(path: Path) -> list[MediaFile]:
    """Up to `MOST_FILES` of each kind. Empty if `path` is text, or a folder that is mostly text."""
    if path.is_dir():
        files = {p.relative_to(path).as_posix(): p for p in path.rglob("*") if p.is_file()}
        entries = {name: (file.stat().st_size, file.read_bytes) for name, file in files.items()}
        return _read(path.name, entries)
    if not path.name.lower().endswith(ARCHIVES):
        return _read(path.name, {path.name: (path.stat().st_size, path.read_bytes)})
    try:
        found = _read_zip(path) if path.suffix.lower() == ".zip" else _read_tar(path)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, RuntimeError):
        raise BitkilnError(
            f"{path.name} cannot be unpacked: it is cut short, or has a password. Pack it again."
        ) from None
    if not found:
        raise BitkilnError(
            f"{path.name} is not an archive of pictures or audio. If it holds text, unpack it."
        )
    return found


def _read_zip(path: Path) -> list[MediaFile]:
    with zipfile.ZipFile(path) as archive:
        members = (member for member in archive.infolist() if not member.is_dir())
        entries = {m.filename: (m.file_size, partial(archive.read, m)) for m in members}
        return _read(path.name, entries)


def _read_tar(path: Path) -> list[MediaFile]:
    with tarfile.open(path) as archive:

        def read(member: tarfile.TarInfo) -> bytes:
            stream = archive.extractfile(member)
            return stream.read() if stream else b""

        entries = {}
        for number, member in enumerate(archive):
            # Even listing a compressed tar unpacks it.
            if number > _MOST_ENTRIES or member.offset + member.size > _LARGEST_TAR:
                raise BitkilnError(f"{path.name} is too large to list. Give a part of it.")
            if member.isfile():
                entries[member.name] = (member.size, partial(read, member))
        return _read(path.name, entries)


def _read(place: str, entries: _Entries) -> list[MediaFile]:
    paths = {name: PurePosixPath(name.replace("\\", "/").lower()) for name in entries}
    shown = sorted(
        (n for n, p in paths.items() if not any(x.startswith((".", "__macosx")) for x in p.parts)),
        key=paths.__getitem__,
    )
    media = [name for name in shown if paths[name].suffix in _KINDS]
    stems = {paths[name].with_suffix("") for name in media}
    data = [
        path
        for path in map(paths.__getitem__, shown)
        if path.suffix in _DATA
        and path.with_suffix("") not in stems
        and path.stem not in _ABOUT_FILES
    ]
    if len(media) <= len(data):
        return []
    chosen = [
        name
        for kind in ("pictures", "audio")
        for name in spread([n for n in media if _KINDS[paths[n].suffix] == kind], MOST_FILES)
    ]
    texts = {paths[name]: name for name in shown if paths[name].suffix == ".txt"}
    captions = {name: texts.get(paths[name].with_suffix(".txt")) for name in chosen}
    size = sum(entries[name][0] for name in (*chosen, *captions.values()) if name) / MB
    limits().check("max_media_mb", size, f"The files to read from {place} take {size:,.0f} MB")
    # In the archive's order: each seek backwards would unpack a compressed tar from its start.
    wanted = {*chosen, *captions.values()}
    content = {name: read() for name, (_, read) in entries.items() if name in wanted}
    return [
        MediaFile(
            readable(name),
            _KINDS[paths[name].suffix],
            content[name],
            decode_text(content[text], readable(text)).strip()[:1000] if text else "",
        )
        for name, text in captions.items()
    ]
