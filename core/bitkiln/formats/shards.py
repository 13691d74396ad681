"""What the formats that are stored as safetensors shards share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from bitkiln.formats.base import Add, Format, S
from bitkiln.records.plan import Shard, Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.safetensors import header_room, read_header, write_shard
from bitkiln.storage.tensors.source import Chunked

# Spare bytes for a tensor that holds text, or that gains a dimension in a stack.
_SLACK_BYTES = 32
_FILE_BYTES, _SMALLEST_SHARD_BYTES = 128, 10**8


class Shards(Format[S]):
    stem = "model"
    framework = "pt"
    """The `format` in each file's metadata."""

    def shards(self, groups: Sequence[Sequence[Weight]]) -> tuple[Shard, ...]:
        keys = [tuple(weight.key for weight in group) for group in groups]
        if len(keys) == 1:
            return (Shard(file=f"{self.stem}.safetensors", keys=keys[0]),)
        return tuple(
            Shard(file=f"{self.stem}-{number:05}-of-{len(keys):05}.safetensors", keys=own)
            for number, own in enumerate(keys, 1)
        )

    def index_file(self, shards: Sequence[Shard]) -> str | None:
        return f"{self.stem}.safetensors.index.json" if len(shards) > 1 else None

    def file_bytes(self, weight: Weight) -> int:
        layout = self.layout(weight).items()
        return sum(info.nbytes + header_room(key, info) + _SLACK_BYTES for key, info in layout)

    def header_bytes(self, weights: Sequence[Weight]) -> int:
        return _FILE_BYTES * (1 + (self.recipe.size or 0) // _SMALLEST_SHARD_BYTES)

    @contextmanager
    def writer(self, path: Path, weights: Sequence[Weight]) -> Iterator[Add]:
        with write_shard(path, self.file_layout(weights).items(), self.framework) as shard:

            def add(weight: Weight, tensors: Mapping[str, Chunked]) -> None:
                for name, tensor in tensors.items():
                    if tensor.slot:
                        shard.add_slot(name, tensor.stacked, tensor.slot[0], tensor.chunks)
                    else:
                        shard.add_chunks(name, tensor.info, tensor.chunks)

            yield add

    def read_back(self, path: Path) -> dict[str, TensorInfo]:
        header = read_header(FolderRepo(path.parent), path.name)
        return {key: entry.info for key, entry in header.items()}
