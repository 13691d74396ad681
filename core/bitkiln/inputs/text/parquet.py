"""Rows of a Parquet file, whose decoded size is known before they are decoded."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from bitkiln.compat import extras
from bitkiln.inputs.text.rows import CHAT_FIELDS, TEXT_FIELDS
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB, limits

HEAD_BYTES = 8 * MB
_HEAD_ROWS = 4096
_BATCH = 64
# Python's memory for one empty row or list item.
_ITEM_BYTES = 50
# Text compresses about three times.
_MOST_COMPRESSION = 30

Reader = Callable[[int, int], bytes]
"""Reads a count of bytes from a start."""


def parquet_rows(name: str, file_bytes: int, read: Reader, *, whole: bool) -> list[Any]:
    """All rows, or the first few megabytes of them."""
    extras.require("parquet", f"Reading {name}")
    import pyarrow.parquet
    from fsspec.spec import AbstractBufferedFile

    def open_file(**options: Any) -> Any:
        fetched = 0

        def cat_file(path: str, start: int, end: int) -> bytes:
            nonlocal fetched
            fetched = min(fetched + end - start, file_bytes)
            what = f"The first rows of {name} take over {fetched / MB:,.0f} MB"
            limits().check("max_calibration_mb", fetched / MB, what)
            return read(start, end - start)

        source = SimpleNamespace(cat_file=cat_file)
        stream = AbstractBufferedFile(source, name, size=file_bytes, cache_type="none")
        return pyarrow.parquet.ParquetFile(stream, buffer_size=MB, pre_buffer=False, **options)

    try:
        file = open_file()
        columns = _wanted_columns(file.schema_arrow)
        if not columns:
            raise BitkilnError(f"{name} has no column of text. Choose a file that has one.")
        batch_rows = _check_size(name, file, open_file, columns, whole)
        rows: list[Any] = []
        size = 0
        for batch in file.iter_batches(batch_rows, columns=columns, use_threads=False):
            rows += batch.to_pylist()
            size += batch.nbytes
            if not whole and not len(rows) % _BATCH and _is_enough(len(rows), size):
                break
    except (pyarrow.ArrowException, UnicodeDecodeError, OSError):
        raise BitkilnError(f"{name} is not a readable Parquet file. Choose another.") from None
    return rows


def _is_enough(rows: int, size: int) -> bool:
    return size > HEAD_BYTES or rows >= _HEAD_ROWS


def _wanted_columns(schema: Any) -> list[str]:
    """The text columns. Binary ones, such as pictures and audio, are never read."""
    usual = [name for name in schema.names if name in TEXT_FIELDS + CHAT_FIELDS]
    texts = (f.name for f in schema if "string" in str(f.type) and "binary" not in str(f.type))
    return sorted(usual) or list(texts)


def _check_size(
    name: str, file: Any, open_file: Callable[..., Any], columns: list[str], whole: bool
) -> int:
    """Refuse rows that decode to more than the limit. Returns how many to decode at a time.

    A few bytes can stand for gigabytes in three ways: compression, a run of list items, and a
    dictionary's text used again and again. The footer shows the first two, and reading the
    dictionaries unexpanded the third.
    """

    def check(size: float) -> None:
        what = f"{'The' if whole else 'The first'} rows of {name} decode to {size / MB:,.0f} MB"
        limits().check("max_calibration_mb", size / MB, f"{what} or more")

    rows = size = 0
    batch_rows = _BATCH
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        chunks = [(group.column(n), file.schema.column(n)) for n in range(group.num_columns)]
        chunks = [(c, leaf) for c, leaf in chunks if leaf.path.partition(".")[0] in columns]
        items = sum(c.num_values for c, leaf in chunks if leaf.max_repetition_level)
        unpacked = sum(c.total_uncompressed_size + c.num_values * leaf.length for c, leaf in chunks)
        claimed = unpacked + items * _ITEM_BYTES
        packed = sum(c.total_compressed_size for c, _ in chunks)
        if whole or claimed > _MOST_COMPRESSION * packed:
            check(claimed)
        # Text that is stored as a difference from the row before has no unexpanded form.
        delta = any("DELTA_BYTE_ARRAY" in c.encodings for c, _ in chunks)
        batch_rows = 1 if delta and unpacked > MB else batch_rows
        paths = [
            leaf.path
            for chunk, leaf in chunks
            if chunk.has_dictionary_page and not any("DELTA" in e for e in chunk.encodings)
        ]
        unexpanded = open_file(metadata=file.metadata, read_dictionary=paths)
        step = 16 * _BATCH if whole and not delta else batch_rows
        for batch in unexpanded.iter_batches(step, [number], columns, use_threads=False):
            # The rows that are read may end one batch later than these.
            last = not whole and _is_enough(rows - _BATCH, size)
            rows += len(batch)
            size += sum(map(_decoded_bytes, batch.columns))
            check(size + rows * _ITEM_BYTES)
            if last:
                return batch_rows
    return batch_rows


def _decoded_bytes(array: Any) -> int:
    import pyarrow.compute
    from pyarrow import types

    if types.is_dictionary(array.type):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return int(pyarrow.compute.sum(lengths).as_py() or 0)
    if types.is_struct(array.type):
        return sum(map(_decoded_bytes, array.flatten()))
    if types.is_nested(array.type):
        return _decoded_bytes(array.values)
    return int(array.nbytes)
