"""One GGUF file's header and tensors, read by byte range."""

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import MB, limits
from bitkiln.records.tensors import ITEM_BYTES, Span, TensorInfo
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import refuse_lfs_pointer

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LONGEST_ARRAY = 1 << 22
_FIRST_READ, _NEXT_READS = 1 << 17, 1 << 21
_SLAB = 1 << 18
_AGAIN = "Download or copy it again."


@dataclass(frozen=True)
class GgufTensor:
    shape: tuple[int, ...]
    """Of its values, in torch's order."""
    kind: str
    """The ggml type, such as `Q4_K`. The plain ones are named as safetensors' dtypes are."""
    span: Span

    @property
    def quantized(self) -> bool:
        return self.kind not in ITEM_BYTES

    @property
    def info(self) -> TensorInfo:
        """A quantized tensor is stored as rows of bytes."""
        if not self.quantized:
            return TensorInfo(self.shape, self.kind)
        return TensorInfo((*self.shape[:-1], self.span.size // math.prod(self.shape[:-1])), "U8")

    def rows(self, start: int, stop: int) -> "GgufTensor":
        """A run of a matrix's rows, or of a stack's matrices. Blocks never cross rows."""
        size = self.span.size // self.shape[0]
        span = Span(self.span.file, self.span.start + start * size, (stop - start) * size)
        return GgufTensor((stop - start, *self.shape[1:]), self.kind, span)

    def unstack(self) -> list["GgufTensor"]:
        return [replace(self.rows(n, n + 1), shape=self.shape[1:]) for n in range(self.shape[0])]


class Gguf(TensorSource):
    """`read` gives a tensor as it is stored, and `decode` its values."""

    def __init__(
        self, repo: Repo, metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensor]
    ) -> None:
        self.repo = repo
        self.metadata = metadata
        self.tensors = tensors
        self.infos = {key: tensor.info for key, tensor in tensors.items()}

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))[:80]

    @property
    def settings(self) -> dict[str, Any]:
        """The architecture's own metadata, without its prefix."""
        prefix, pairs = f"{self.architecture}.", self.metadata.items()
        return {key.removeprefix(prefix): value for key, value in pairs if key.startswith(prefix)}

    def read(self, key: str) -> torch.Tensor:
        span, info = self.tensors[key].span, self.infos[key]
        data = torch.empty(span.size, dtype=torch.uint8, device="cpu")
        self.repo.read_into(span.file, span.start, data.numpy().data)
        return data.view(TORCH_DTYPES[info.dtype]).view(info.shape)

    def spans(self, key: str) -> list[Span]:
        return [self.tensors[key].span]

    def decode(self, key: str) -> torch.Tensor:
        tensor = self.tensors[key]
        if not tensor.quantized:
            return self.read(key)
        values = torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
        for out, slab in zip(values.view(-1).split(_SLAB), self.decode_chunks(key), strict=True):
            out.copy_(slab)
        return values

    def decode_chunks(self, key: str) -> Iterator[torch.Tensor]:
        """A quantized tensor's values, flat."""
        import gguf

        kind = gguf.GGMLQuantizationType[self.tensors[key].kind]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        # The package loops over 16 rows at a time and then joins them: give it one long row.
        for piece in self.read(key).view(-1).split(_SLAB // block * block_bytes):
            yield torch.from_numpy(gguf.dequantize(piece.numpy(), kind))

    def require_decodable(self) -> None:
        import gguf

        examples = {tensor.kind: key for key, tensor in self.tensors.items() if tensor.quantized}
        for name, key in examples.items():
            kind = gguf.GGMLQuantizationType[name]
            block = torch.zeros(gguf.GGML_QUANT_SIZES[kind][1], dtype=torch.uint8, device="cpu")
            try:
                gguf.dequantize(block.numpy(), kind)
            except NotImplementedError:
                raise BitkilnError(
                    f"{key} is of the type {name}, which the gguf package cannot decode. "
                    "Use a file of another type."
                ) from None


def read_file(repo: Repo, file: str) -> Gguf:
    """Every tensor is checked against its type, its neighbours and the file's size."""
    header = _Header(repo, file)
    count, entries = header.start()
    metadata = {header.text(): header.value(header.number("I")) for _ in range(entries)}
    rows = [header.tensor_row() for _ in range(count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise header.damaged()
    end = start = header.place + -header.place % alignment
    tensors: dict[str, GgufTensor] = {}
    last = ""
    for row in sorted(rows, key=lambda row: row.offset):
        tensor = _tensor(file, row, start)
        if row.name in tensors:
            raise BitkilnError(f"{row.name} is in {file} twice. {_AGAIN}")
        if tensor.span.start != end + -end % alignment:
            raise _wrong_shape(file, last or row.name, tensors.get(last, tensor))
        end, last, tensors[row.name] = tensor.span.start + tensor.span.size, row.name, tensor
        if end > repo.files[file]:
            raise BitkilnError(
                f"{file} is truncated, or the shape of {row.name} is wrong: it ends at byte "
                f"{end:,}, and the file has {repo.files[file]:,}. {_AGAIN}"
            )
    if last and repo.files[file] > end + -end % alignment:
        raise _wrong_shape(file, last, tensors[last])
    return Gguf(repo, metadata, tensors)


@dataclass(frozen=True)
class _Row:
    name: str
    shape: tuple[int, ...]
    kind: int
    offset: int


def _tensor(file: str, row: _Row, start: int) -> GgufTensor:
    import gguf

    if row.kind not in gguf.GGML_QUANT_SIZES:
        raise BitkilnError(
            f"{row.name} in {file} is of ggml type {row.kind}, which is unknown to the gguf "
            "package. Use a file of a standard type, such as Q4_K_M or Q8_0."
        )
    name = gguf.GGMLQuantizationType(row.kind).name
    block, block_bytes = gguf.GGML_QUANT_SIZES[row.kind]
    if 0 in row.shape or (1, *row.shape)[-1] % block:
        raise BitkilnError(
            f"{row.name} in {file} has the shape {list(row.shape)}, which {name}'s blocks of "
            f"{block} do not fit. Convert the model again."
        )
    size = math.prod(row.shape) // block * block_bytes
    return GgufTensor(row.shape, name, Span(file, start + row.offset, size))


def _wrong_shape(file: str, name: str, tensor: GgufTensor) -> BitkilnError:
    return BitkilnError(
        f"{name} in {file} has the shape {list(tensor.shape)}, which as {tensor.kind} does not "
        f"fit the bytes that it has in the file. {_AGAIN}"
    )


class _Header:
    """A header does not state its length, so it is fetched in steps as it is parsed."""

    def __init__(self, repo: Repo, file: str) -> None:
        self._repo = repo
        self._file = file
        self._data = bytearray(repo.read(file, 0, _FIRST_READ))
        self.place = 0

    def start(self) -> tuple[int, int]:
        """The number of tensors and of metadata entries."""
        refuse_lfs_pointer(bytes(self._data[:64]), self._file)
        if self._data[:4] != b"GGUF":
            raise BitkilnError(f"{self._file} is not a GGUF file. {_AGAIN}")
        _, version, count, entries = self._unpack("IIQQ")
        if version not in (2, 3):
            raise BitkilnError(
                f"{self._file} is not little-endian GGUF of version 2 or 3. "
                "Convert the model again with a current llama.cpp."
            )
        limits().check("max_tensors", count, f"{self._file} lists {count:,} tensors")
        limits().check("max_tensors", entries, f"{self._file} lists {entries:,} settings")
        return count, entries

    def damaged(self) -> BitkilnError:
        return BitkilnError(f"The header of {self._file} is truncated or damaged. {_AGAIN}")

    def number(self, code: str) -> Any:
        return self._unpack(code)[0]

    def text(self) -> str:
        length = int.from_bytes(self._take(8), "little")
        return self._take(length).decode("utf-8", "replace")

    def value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            item, count = self._unpack("IQ")
            if item in _NUMBERS and count <= _LONGEST_ARRAY:
                return list(self._unpack(f"{count}{_NUMBERS[item]}"))
            if item == _STRING and count <= _LONGEST_ARRAY:
                return [self.text() for _ in range(count)]
        raise self.damaged()

    def tensor_row(self) -> _Row:
        name, rank = self.text(), self.number("I")
        if rank > 8 or len(name) > 1000:
            raise self.damaged()
        *sides, kind, offset = self._unpack(f"{rank}QIQ")
        return _Row(name, tuple(sides[::-1]), kind, offset)

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _take(self, size: int) -> bytearray:
        start, self.place = self.place, self.place + size
        if self.place > len(self._data):
            self._fetch()
        return self._data[start : self.place]

    def _fetch(self) -> None:
        if self.place > self._repo.files[self._file]:
            raise self.damaged()
        size, held = self.place / MB, len(self._data)
        limits().check("max_header_mb", size, f"The header of {self._file} is over {size:,.0f} MB")
        self._data += self._repo.read(self._file, held, max(self.place - held, _NEXT_READS))
