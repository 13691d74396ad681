"""Safetensors files, read by byte range so that the Hub and a disk look alike."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from bitkiln.numerics.dtypes import DTYPE_NAMES, TORCH_DTYPES
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB, limits
from bitkiln.records.tensors import ITEM_BYTES, Span, TensorInfo
from bitkiln.storage.disk import replacing
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import refuse_lfs_pointer
from bitkiln.wording.units import human_bytes

FIRST_READ = 1 << 16
_CHUNK_BYTES = 1 << 22
_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class Entry:
    info: TensorInfo
    span: Span


class Safetensors(TensorSource):
    def __init__(self, repo: Repo, entries: Mapping[str, Entry]) -> None:
        self._repo = repo
        self.entries = entries
        self.infos = {key: entry.info for key, entry in entries.items()}

    def with_entries(self, entries: Mapping[str, Entry]) -> "Safetensors":
        """The same files, with their bytes named or divided differently."""
        return Safetensors(self._repo, entries)

    def read(self, key: str) -> torch.Tensor:
        entry = self.entries[key]
        return self._read(entry, 0, entry.span.size).view(entry.info.shape)

    def spans(self, key: str) -> list[Span]:
        return [self.entries[key].span]

    def read_slice(self, key: str, index: int) -> torch.Tensor:
        entry = self.entries[key]
        size = entry.span.size // entry.info.shape[0]
        return self._read(entry, index * size, size).view(entry.info.shape[1:])

    def slice_spans(self, key: str, index: int) -> list[Span]:
        entry = self.entries[key]
        size = entry.span.size // entry.info.shape[0]
        return [Span(entry.span.file, entry.span.start + index * size, size)]

    def chunks(self, key: str) -> Iterator[torch.Tensor]:
        entry = self.entries[key]
        for offset in range(0, max(entry.span.size, 1), _CHUNK_BYTES):
            yield self._read(entry, offset, min(_CHUNK_BYTES, entry.span.size - offset))

    def sample(self, key: str) -> bytes:
        span = self.entries[key].span
        return self._repo.read(span.file, span.start, min(span.size, 4096))

    def _read(self, entry: Entry, offset: int, size: int) -> torch.Tensor:
        dtype = TORCH_DTYPES[entry.info.dtype]
        tensor = torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu")
        if size:
            buffer = tensor.view(torch.uint8).numpy().data
            self._repo.read_into(entry.span.file, entry.span.start + offset, buffer)
        return tensor


def read_metadata(repo: Repo, file: str) -> dict[str, str]:
    """Of a file whose header is known to be sound."""
    length = int.from_bytes(repo.read(file, 0, 8), "little")
    return dict(json.loads(repo.read(file, 8, length)).get("__metadata__") or {})


def read_header(repo: Repo, file: str) -> dict[str, Entry]:
    """The file's tensors in the order of their bytes, each checked against the file's size."""
    size = repo.files[file]
    first = repo.read(file, 0, FIRST_READ)
    refuse_lfs_pointer(first, file)
    length = int.from_bytes(first[:8], "little")
    if size > 8 and first[8:9] != b"{":
        raise BitkilnError(f"{file} is not a safetensors file. {_AGAIN}")
    if size < 8 + max(length, 2):
        raise BitkilnError(
            f"{file} is truncated or damaged: its header claims {human_bytes(length)}, "
            f"and the whole file is {human_bytes(size)}. {_AGAIN}"
        )
    limits().check("max_header_mb", length / MB, f"The header of {file} is {human_bytes(length)}")
    text = first[8 : 8 + length] + repo.read(file, len(first), max(8 + length - len(first), 0))
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        raise BitkilnError(f"The header of {file} is damaged. {_AGAIN}") from None
    header.pop("__metadata__", None)
    limits().check("max_tensors", len(header), f"{file} lists {len(header):,} tensors")
    entries = {key: _entry(file, key, fields, 8 + length) for key, fields in header.items()}
    entries = dict(
        sorted(entries.items(), key=lambda item: (item[1].span.start, item[1].span.size))
    )
    end = 8 + length
    for key, entry in entries.items():
        if entry.span.start < end:
            raise BitkilnError(f"{key} overlaps another tensor in {file}. {_AGAIN}")
        end = entry.span.start + entry.span.size
        if end > size:
            raise BitkilnError(
                f"{file} is truncated or incomplete: {key} ends at byte {end:,}, "
                f"and the file has {size:,}. {_AGAIN}"
            )
    return entries


def _entry(file: str, key: str, fields: Any, data_start: int) -> Entry:
    try:
        info = TensorInfo(tuple(fields["shape"]), str(fields["dtype"]))
        start, stop = fields["data_offsets"]
        sound = all(type(n) is int and 0 <= n < 2**62 for n in (*info.shape, start, stop))
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound or len(info.shape) > 16:
        raise BitkilnError(f"The header of {file} is damaged at {key}. {_AGAIN}")
    if info.dtype not in ITEM_BYTES:
        raise BitkilnError(
            f"{key} in {file} has the dtype {info.dtype[:20]}, which bitkiln cannot read. "
            "Use the model's 16-bit original."
        )
    if stop - start != info.nbytes:
        raise BitkilnError(
            f"{key} in {file} has the shape {list(info.shape)}, which does not fit its "
            f"{stop - start:,} bytes. {_AGAIN}"
        )
    return Entry(info, Span(file, data_start + start, info.nbytes))


_ALIGNMENT = 8
_ENTRY_BYTES = 80


class ShardWriter:
    def __init__(self, stream: BinaryIO, header_bytes: int, framework: str) -> None:
        self._stream = stream
        self._header_bytes = header_bytes
        self._header: dict[str, object] = {"__metadata__": {"format": framework}}
        self._ragged: list[tuple[str, TensorInfo, list[Tensor]]] = []
        self._stacks: dict[str, tuple[int, set[int]]] = {}
        """Where each stack starts, and the slots that it still lacks."""
        self._held: dict[str, list[Tensor]] = {}
        self._size = 0

    def add(self, key: str, tensor: Tensor) -> None:
        self.add_chunks(key, TensorInfo(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype]), [tensor])

    def add_chunks(self, key: str, info: TensorInfo, chunks: Iterable[Tensor]) -> None:
        # The format allows no gaps, so tensors that would misalign their followers go last.
        if info.nbytes % _ALIGNMENT:
            self._ragged.append((key, info, list(chunks)))
        else:
            self._append(key, info, chunks)

    def add_slot(self, key: str, stack: TensorInfo, slot: int, chunks: Iterable[Tensor]) -> None:
        """One tensor of a stack. They may come in any order, with others between them."""
        count = stack.shape[0]
        if key not in self._stacks:
            self._stacks[key] = self._size, set(range(count))
            if stack.nbytes % _ALIGNMENT:
                self._held[key] = [torch.empty(0)] * count
                self._ragged.append((key, stack, self._held[key]))
            else:
                self._reserve(key, stack)
        (start, lacking), size = self._stacks[key], stack.nbytes // count
        lacking.remove(slot)
        if key in self._held:
            self._held[key][slot] = torch.cat([chunk.reshape(-1) for chunk in chunks])
        else:
            self._write(key, start + slot * size, size, chunks)

    def _append(self, key: str, info: TensorInfo, chunks: Iterable[Tensor]) -> None:
        self._write(key, self._reserve(key, info), info.nbytes, chunks)

    def _reserve(self, key: str, info: TensorInfo) -> int:
        if key in self._header:
            raise ValueError(f"{key} was written twice")
        start, self._size = self._size, self._size + info.nbytes
        offsets = [start, self._size]
        self._header[key] = {"dtype": info.dtype, "shape": info.shape, "data_offsets": offsets}
        return start

    def _write(self, key: str, start: int, size: int, chunks: Iterable[Tensor]) -> None:
        self._stream.seek(8 + self._header_bytes + start)
        for chunk in chunks:
            if chunk.numel():
                flat = chunk.cpu().contiguous().view(-1)
                size -= self._stream.write(flat.view(torch.uint8).numpy().data)
        if size:
            raise ValueError(f"{key} was not written with the size that was announced")

    def _finish(self) -> None:
        if unfilled := [key for key, (_, lacking) in self._stacks.items() if lacking]:
            raise ValueError(f"{unfilled[0]} lacks some of its tensors")
        for key, info, chunks in sorted(self._ragged, key=lambda item: -ITEM_BYTES[item[1].dtype]):
            self._append(key, info, chunks)
        header = json.dumps(self._header, separators=(",", ":")).encode()
        if len(header) > self._header_bytes:
            raise ValueError("more tensors were written than were announced")
        self._stream.seek(0)
        self._stream.write(self._header_bytes.to_bytes(8, "little"))
        self._stream.write(header.ljust(self._header_bytes))


def header_room(key: str, info: TensorInfo) -> int:
    return len(json.dumps([key, info.shape])) + _ENTRY_BYTES


@contextmanager
def write_shard(
    path: Path, expected: Iterable[tuple[str, TensorInfo]], framework: str = "pt"
) -> Iterator[ShardWriter]:
    """`expected` sizes the room for the header. The file appears only if the block succeeds."""
    room = 64 + sum(header_room(key, info) for key, info in expected)
    with replacing(path) as stream:
        writer = ShardWriter(stream, room + -room % _ALIGNMENT, framework)
        yield writer
        writer._finish()


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    infos = {k: TensorInfo(tuple(t.shape), DTYPE_NAMES[t.dtype]) for k, t in tensors.items()}
    with write_shard(path, infos.items()) as shard:
        for key, tensor in tensors.items():
            shard.add(key, tensor)
