"""Writing the weights of a part as one safetensors file, one tensor at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import torch
from torch import Tensor

from bitkiln.formats.base import stored_key
from bitkiln.formats.encoder import Encoder
from bitkiln.numerics.dtypes import checked_cast
from bitkiln.numerics.sparsity import SparsityTally
from bitkiln.planning.weights import EXTRA
from bitkiln.records.plan import Part, Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.safetensors import Safetensors, ShardWriter, read_header, write_shard
from bitkiln.workspace import Workspace

Encoded = tuple[dict[str, Tensor], SparsityTally]

# Weights that are being rounded at once, beyond the first tensor.
_IN_FLIGHT = 36_000_000


class ShardPart:
    def __init__(self, space: Workspace, device: torch.device) -> None:
        self._space = space
        self._encoder = Encoder(space, space.format, device) if space.format else None

    def write(self, part: Part, sparsity: SparsityTally) -> Iterator[Weight]:
        """Gives each weight when it is written."""
        space = self._space
        weights = [space.weights[key] for key in part.keys]
        expected = [item for weight in weights for item in self._layout(weight).items()]
        encoded = _ahead(list(filter(_is_encoded, weights)), self._encode)
        with write_shard(space.output / part.file, expected) as shard:
            for weight in weights:
                if _is_encoded(weight):
                    tensors, tally = next(encoded)
                    sparsity.merge(tally)
                    for key, tensor in tensors.items():
                        shard.add(key, tensor)
                elif weight.action == "keep" or not self._equals_its_tie(weight):
                    self._copy(weight, shard)
                yield weight

    def read_back(self, part: Part) -> dict[str, TensorInfo]:
        header = read_header(FolderRepo(self._space.output), part.file)
        return {key: entry.info for key, entry in header.items()}

    def _layout(self, weight: Weight) -> dict[str, TensorInfo]:
        if self._space.format and weight.action == "quantize":
            layout = self._space.format.layout(*weight.matrix, weight.group)
            return {stored_key(weight.key, name): info for name, info in layout.items()}
        return {weight.key: TensorInfo(weight.shape, weight.dtype)}

    def _encode(self, weight: Weight) -> Encoded:
        tally = SparsityTally()
        if not self._encoder or weight.action == "keep":
            values = checked_cast(
                self._space.source.tensors.read(weight.key), weight.dtype, weight.key
            )
            tally.add_if_sparse(values.T if weight.transposed else values)
            return {weight.key: values}, tally
        values = self._encoder.read(weight)
        tally.add_if_sparse(values)
        if self._space.plan.recipe.method == "calibrated":
            return {key: self._solved.read(key) for key in sorted(self._layout(weight))}, tally
        return self._encoder.pack(weight, self._encoder.grid(weight, values).nearest(values)), tally

    @cached_property
    def _solved(self) -> Safetensors:
        repo = FolderRepo(self._space.solved)
        files = [name for name in repo.files if name.endswith(".safetensors")]
        return Safetensors(repo, {k: e for f in files for k, e in read_header(repo, f).items()})

    def _copy(self, weight: Weight, shard: ShardWriter) -> None:
        chunks = self._space.source.tensors.chunks(weight.key)
        # An extra may be a mask of infinities, and nothing of ours computes with it.
        if weight.reason != EXTRA:
            chunks = (checked_cast(chunk, weight.dtype, weight.key) for chunk in chunks)
        shard.add_chunks(weight.key, TensorInfo(weight.shape, weight.dtype), chunks)

    def _equals_its_tie(self, weight: Weight) -> bool:
        tensors = self._space.source.tensors
        pairs = zip(tensors.chunks(weight.key), tensors.chunks(weight.bundle), strict=False)
        return all(torch.equal(mine, theirs) for mine, theirs in pairs)


def _is_encoded(weight: Weight) -> bool:
    """Linear layers are read whole, and their zeros counted. The rest is copied in chunks."""
    return weight.linear and len(weight.shape) == 2 and weight.action in ("quantize", "keep")


def _ahead(weights: Sequence[Weight], encode: Callable[[Weight], Encoded]) -> Iterator[Encoded]:
    """Encode in order, on other threads, so that reading, rounding and writing overlap."""
    pending: deque[tuple[int, Future[Encoded]]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for weight in weights:
            while pending and sum(size for size, _ in pending) + weight.numel > _IN_FLIGHT:
                yield pending.popleft()[1].result()
            pending.append((weight.numel, pool.submit(encode, weight)))
        while pending:
            yield pending.popleft()[1].result()
