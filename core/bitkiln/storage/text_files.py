"""Text and JSON files as editors save them."""

import codecs
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB, limits
from bitkiln.storage.disk import replacing
from bitkiln.storage.repo import Repo

TOKENIZER_FILE = re.compile(
    r"tokenizer[\w.-]*|tekken\.json|special_tokens_map\.json|added_tokens\.json|merges\.txt"
    r"|[\w.-]*vocab[\w.-]*|[\w.-]+\.(model|spm|tiktoken)|bpe\.codes"
)
LFS_POINTER = b"version https://git-lfs"

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:400:2].count(0), data[1:400:2].count(0)
    if max(even, odd) > len(data[:400]) / 4 > 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def decode_text(data: bytes, name: str) -> str:
    """The text, with Unix line ends and no byte order mark."""
    refuse_lfs_pointer(data, name)
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise BitkilnError(
            f"{name} is not UTF-8 or UTF-16 text (see byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise BitkilnError(f"{name} holds NUL bytes, so it is not plain text. Save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def refuse_lfs_pointer(start: bytes, name: str) -> None:
    if start.startswith(LFS_POINTER):
        raise BitkilnError(
            f"{name} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its folder, or give the Hub id instead."
        )


def parse_json(data: bytes, name: str) -> dict[str, Any]:
    text = decode_text(data, name)
    if not text.strip():
        raise BitkilnError(f"{name} is empty. Restore it from the original model.")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BitkilnError(f"{name} is not valid JSON: {error}. Correct the file.") from None
    if not isinstance(content, dict):
        raise BitkilnError(f"{name} must hold a JSON object, in braces. Correct the file.")
    return content


def check_config_size(file: str, size: int) -> None:
    """Refuse a config or a chat template that is too large to parse. Other files pass."""
    if re.search(r"(config|chat_template|special_tokens_map)\.json$|\.jinja2?$", file):
        # A tokenizer's config may list thousands of added tokens.
        limit = "max_header_mb" if file.endswith("tokenizer_config.json") else "max_config_mb"
        limits().check(limit, size / MB, f"{file} is {size / MB:,.0f} MB")


def read_json(repo: Repo, file: str, limit: str = "max_config_mb") -> dict[str, Any]:
    size = repo.files[file] / MB
    limits().check(limit, size, f"{file} is {size:,.0f} MB")
    return parse_json(repo.read(file), file)


def write_json(path: Path, content: object) -> None:
    """Readers see the old file or the new one, never a part."""
    with replacing(path) as stream:
        stream.write(json.dumps(content, indent=2).encode() + b"\n")


def has_tokenizer(files: Iterable[str]) -> bool:
    settings = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
    return any(TOKENIZER_FILE.fullmatch(name) and name not in settings for name in files)


def has_processor(files: Iterable[str]) -> bool:
    return any(re.fullmatch(r"\w*processor_config\.json", name) for name in files)
