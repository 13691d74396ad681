"""The first rows of a dataset, without downloading the rest of it."""

import io
import re
import zlib
from typing import Any

from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB, limits
from bitkiln.storage.repo import Repo
from bitkiln.storage.text_files import decode_text

_DATA = re.compile(r"(?i).+\.(parquet|(jsonl?|ndjson|txt)(\.gz)?)")
_NOT_DATA = re.compile(r"(?i)dataset_info|state\.json|requirements|licen[cs]e|^\.")
_HEAD_BYTES = 8 * MB
_ROWS = 4096


def first_rows(repo: Repo) -> tuple[str, str | list[Any]]:
    """A data file's name, with its first text, or with its first rows if it is Parquet."""
    names = [
        name
        for name in repo.files
        if _DATA.fullmatch(name) and not _NOT_DATA.search(name) and name.startswith(repo.focus)
    ]
    if not names:
        raise BitkilnError(
            f"{repo.name} has no Parquet, JSON Lines or text file. Choose another dataset, or "
            "give a file."
        )
    name = min(names, key=lambda name: ("train" not in name.lower(), name))
    if name.lower().endswith(".parquet"):
        return name, _parquet_rows(repo, name)
    data = repo.read(name, 0, _HEAD_BYTES)
    cut = len(data) < repo.files[name]
    if name.lower().endswith(".gz"):
        try:
            unzip = zlib.decompressobj(wbits=31)
            data, cut = unzip.decompress(data, _HEAD_BYTES), not unzip.eof
        except zlib.error:
            raise BitkilnError(f"{name} is not a gzip file. Choose another dataset.") from None
    return name, decode_text(data[: data.rfind(b"\n") + 1] if cut else data, name)


def _parquet_rows(repo: Repo, name: str) -> list[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(
            _RangeFile(repo, name), buffer_size=MB, pre_buffer=False
        )
        wanted = {"text", "content", "messages", "conversations"} & {*table.schema_arrow.names}
        if not wanted:
            raise BitkilnError(
                f'{name} has no "text" or "messages" column. Choose a dataset that has one.'
            )
        rows: list[Any] = []
        size = 0
        for batch in table.iter_batches(64, columns=sorted(wanted), use_threads=False):
            rows += batch.to_pylist()
            if (size := size + batch.nbytes) > _HEAD_BYTES or len(rows) >= _ROWS:
                break
    except pyarrow.ArrowException:
        raise BitkilnError(f"{name} is not a readable Parquet file. Choose another.") from None
    return rows


class _RangeFile(io.RawIOBase):
    def __init__(self, repo: Repo, name: str) -> None:
        self._repo, self._name = repo, name
        self._position = self._fetched = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._repo.files[self._name])[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        self._fetched += size if size >= 0 else self._repo.files[self._name]
        what = f"The first rows of {self._name} take over {self._fetched / MB:,.0f} MB"
        limits().check("max_calibration_mb", self._fetched / MB, what)
        data = self._repo.read(self._name, self._position, size if size >= 0 else None)
        self._position += len(data)
        return data
