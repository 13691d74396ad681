"""Writing a GGUF file piece by piece, without holding it in memory.

The header comes last. Its length depends only on names and ranks, so a tensor's type can wait
until its values have been seen.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 32


class GgufWriter:
    def __init__(self, stream: BinaryIO, start: int) -> None:
        self._stream = stream
        self._end = start
        self.kinds: dict[str, str] = {}

    def add(self, key: str, kind: str, chunks: Iterable[Tensor]) -> None:
        self._stream.seek(self._end)
        for chunk in chunks:
            self._stream.write(chunk.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        self._stream.write(bytes(-self._stream.tell() % _ALIGNMENT))
        self._end, self.kinds[key] = self._stream.tell(), kind


@contextmanager
def write_gguf(
    path: Path, architecture: str, kind: str, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[GgufWriter]:
    """`kind` is the type of most weights. The file appears only if the block succeeds."""
    partial, scratch = (path.with_name(path.name + end) for end in (".partial", ".head.partial"))

    def header(kinds: Mapping[str, str]) -> bytes:
        _write_header(scratch, architecture, kind, shapes, kinds)
        content = scratch.read_bytes()
        return content + bytes(-len(content) % _ALIGNMENT)

    try:
        with partial.open("wb") as stream:
            writer = GgufWriter(stream, len(header(dict.fromkeys(shapes, "F32"))))
            yield writer
            if writer.kinds.keys() != shapes.keys():
                raise ValueError("other tensors were written than were announced")
            stream.truncate()
            stream.seek(0)
            stream.write(header(writer.kinds))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        scratch.unlink(missing_ok=True)


def _write_header(
    path: Path,
    architecture: str,
    kind: str,
    shapes: Mapping[str, tuple[int, ...]],
    kinds: Mapping[str, str],
) -> None:
    import gguf

    writer: Any = gguf.GGUFWriter(path, architecture)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    for key, name in kinds.items():
        stored = gguf.GGMLQuantizationType[name]
        block, block_bytes = gguf.GGML_QUANT_SIZES[stored]
        size = int(np.prod(shapes[key])) // block * block_bytes
        writer.add_tensor_info(key, shapes[key], np.dtype(np.float32), size, stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
