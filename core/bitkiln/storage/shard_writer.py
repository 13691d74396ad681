"""Writing a safetensors file tensor by tensor, without holding it in memory."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from bitkiln.numerics.dtypes import DTYPE_NAMES
from bitkiln.records.tensors import ITEM_BYTES, TensorInfo

_ALIGNMENT = 8
_ENTRY_BYTES = 80


class ShardWriter:
    def __init__(self, stream: BinaryIO, header_bytes: int) -> None:
        self._stream = stream
        self._header_bytes = header_bytes
        self._header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._ragged: list[tuple[str, TensorInfo, list[Tensor]]] = []
        self._size = 0
        stream.seek(8 + header_bytes)

    def add(self, key: str, tensor: Tensor) -> None:
        self.add_chunks(key, TensorInfo(tuple(tensor.shape), DTYPE_NAMES[tensor.dtype]), [tensor])

    def add_chunks(self, key: str, info: TensorInfo, chunks: Iterable[Tensor]) -> None:
        # The format allows no gaps, so tensors that would misalign their followers go last.
        if info.nbytes % _ALIGNMENT:
            self._ragged.append((key, info, list(chunks)))
        else:
            self._append(key, info, chunks)

    def _append(self, key: str, info: TensorInfo, chunks: Iterable[Tensor]) -> None:
        start = self._size
        for chunk in chunks:
            if chunk.numel():
                flat = chunk.cpu().contiguous().view(-1)
                self._size += self._stream.write(flat.view(torch.uint8).numpy().data)
        if self._size - start != info.nbytes or key in self._header:
            raise ValueError(f"{key} was written twice, or not with the size of {info}")
        offsets = [start, self._size]
        self._header[key] = {"dtype": info.dtype, "shape": info.shape, "data_offsets": offsets}

    def _finish(self) -> None:
        for key, info, chunks in sorted(self._ragged, key=lambda item: -ITEM_BYTES[item[1].dtype]):
            self._append(key, info, chunks)
        header = json.dumps(self._header, separators=(",", ":")).encode()
        if len(header) > self._header_bytes:
            raise ValueError("more tensors were written than were announced")
        self._stream.seek(0)
        self._stream.write(self._header_bytes.to_bytes(8, "little"))
        self._stream.write(header.ljust(self._header_bytes))


@contextmanager
def write_shard(path: Path, expected: Iterable[tuple[str, TensorInfo]]) -> Iterator[ShardWriter]:
    """`expected` sizes the room for the header. The file appears only if the block succeeds."""
    room = 64 + sum(len(json.dumps([key, info.shape])) + _ENTRY_BYTES for key, info in expected)
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as stream:
            writer = ShardWriter(stream, room + -room % _ALIGNMENT)
            yield writer
            writer._finish()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
