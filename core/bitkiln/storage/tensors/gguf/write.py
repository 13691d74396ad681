"""Writing a GGUF file piece by piece, without holding it in memory.

The header comes last. Its length depends only on names and ranks, so a tensor's type can wait
until its values have been seen.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from bitkiln.storage.disk import replacing

_VERSION, _ALIGNMENT = 3, 32
# llama.cpp insists on each entry's type: counts are unsigned alone, and signed in arrays.
_SCALARS = {bool: (7, "?"), int: (4, "I"), float: (6, "f"), str: (8, "")}
_ITEMS = _SCALARS | {int: (5, "i")}
_EXACT = {"uint16": 2, "int32": 5}
_WIDE = (11, "q")
_BYTE, _ARRAY = 0, 9


@dataclass
class _Place:
    kind: int
    offset: int
    size: int
    filled: int = 0


class GgufWriter:
    def __init__(self, stream: BinaryIO, start: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._stream, self._start, self._shapes = stream, start, shapes
        self.end = start
        self.places: dict[str, _Place] = {}

    def add(self, key: str, kind: str, chunks: Iterable[Tensor], slot: int | None = None) -> None:
        """With `slot`, the chunks are only the part from that index of the first dimension."""
        import gguf

        shape = self._shapes[key]
        if key not in self.places:
            stored = gguf.GGMLQuantizationType[kind]
            block, block_bytes = gguf.GGML_QUANT_SIZES[stored]
            size = math.prod(shape) // block * block_bytes
            self.places[key] = _Place(int(stored), self.end - self._start, size)
            self.end += padded(size)
        place = self.places[key]
        self._stream.seek(
            self._start + place.offset + (slot * place.size // shape[0] if slot else 0)
        )
        for chunk in chunks:
            data = chunk.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            place.filled += self._stream.write(data)


@contextmanager
def write_gguf(
    path: Path,
    architecture: str,
    kind: str,
    shapes: Mapping[str, tuple[int, ...]],
    metadata: Mapping[str, Any] | None = None,
) -> Iterator[GgufWriter]:
    """`kind` is the type of most weights. The file appears only if the block succeeds."""
    settings = _settings(architecture, kind, len(shapes), metadata or {})
    with replacing(path) as stream:
        start = len(_header(settings, shapes))
        yield (writer := GgufWriter(stream, start, shapes))
        if {key for key, p in writer.places.items() if p.filled == p.size} != shapes.keys():
            raise ValueError("other tensors were written than were announced")
        stream.truncate(writer.end)
        stream.seek(0)
        stream.write(_header(settings, shapes, writer.places))


def header_size(
    architecture: str, kind: str, shapes: Mapping[str, tuple[int, ...]], metadata: Mapping[str, Any]
) -> int:
    return len(_header(_settings(architecture, kind, len(shapes), metadata), shapes))


def padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _settings(architecture: str, kind: str, count: int, metadata: Mapping[str, Any]) -> bytes:
    import gguf

    entries = {
        "general.architecture": architecture,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{kind}"]),
        **metadata,
    }
    settings = b"GGUF" + struct.pack("<IQQ", _VERSION, count, len(entries))
    return settings + b"".join(_text(key) + _value(value) for key, value in entries.items())


def _header(
    settings: bytes, shapes: Mapping[str, tuple[int, ...]], places: Mapping[str, _Place] = {}
) -> bytes:
    rows = (places or dict.fromkeys(shapes, _Place(0, 0, 0))).items()
    content = settings + b"".join(_row(key, shapes[key], place) for key, place in rows)
    return content.ljust(padded(len(content)), b"\0")


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "replace")
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    """The `gguf` package's writer refuses empty arrays, and takes seconds for a vocabulary."""
    if isinstance(value, bytes):
        return struct.pack("<IIQ", _ARRAY, _BYTE, len(value)) + value
    if isinstance(value, np.integer):
        return struct.pack("<I", _EXACT[value.dtype.name]) + value.tobytes()
    if isinstance(value, list):
        items, (kind, code) = value, _ITEMS[type(value[0]) if value else str]
        kind, code = _WIDE if code == "i" and max(map(abs, items)) >= 2**31 else (kind, code)
        head = struct.pack("<IIQ", _ARRAY, kind, len(items))
    else:
        items, (kind, code) = [value], _SCALARS[type(value)]
        kind, code = _WIDE if code == "I" and not 0 <= value < 2**32 else (kind, code)
        head = struct.pack("<I", kind)
    return head + (
        struct.pack(f"<{len(items)}{code}", *items) if code else b"".join(map(_text, items))
    )


def _row(key: str, shape: tuple[int, ...], place: _Place) -> bytes:
    sides = struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
    return _text(key) + sides + struct.pack("<IQ", place.kind, place.offset)
