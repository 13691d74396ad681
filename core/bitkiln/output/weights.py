"""Writing the output's weight files, one tensor at a time and each file at most once."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import torch

from bitkiln.formats.base import stored_key
from bitkiln.formats.encoder import Encoder, sample_key
from bitkiln.inputs.imatrix import IMPORTANCE
from bitkiln.model.adapter.merge import Merged
from bitkiln.model.stacks import unsplit
from bitkiln.numerics.dtypes import TORCH_DTYPES, checked_cast, checked_chunks
from bitkiln.numerics.sparsity import SparsityTally
from bitkiln.numerics.survival import SurvivalTally, sampled_columns
from bitkiln.part import Part, Receipt
from bitkiln.records.events import Event
from bitkiln.records.plan import Shard, Weight
from bitkiln.records.results.report import Calibration
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.durable import synced_while_written
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.safetensors import Safetensors, read_header
from bitkiln.storage.tensors.source import Chunked

Encoded = tuple[Weight, dict[str, Chunked], SparsityTally]

# The most weights that are rounded at once, unless one tensor has more.
_IN_FLIGHT = 36_000_000


class ShardWriter:
    def __init__(self, part: Part, device: torch.device) -> None:
        self._part, self._format = part, part.format
        self._format.calibration = part.load_mark("text", Calibration)
        self._format.planned = part.plan.weights
        self._tensors, self._threads = part.source.tensors, torch.get_num_threads()
        self._encoder = Encoder(self._format, part.plan.quantized, device)
        # Dense layers keep the adapter's whole change, and would hide what quantized ones lose.
        adapted = list(filter(self._encoder.is_adapted, part.plan.weights))
        self._adapted = {weight.key for weight in [w for w in adapted if w.codec] or adapted}
        self._sizes = {
            shard.file: sum(part.weights[key].numel for key in shard.keys)
            for shard in part.plan.shards
        }

    def write(self, shard: Shard) -> Iterator[Event]:
        """Does nothing if the shard is finished."""
        part, path = self._part, self._part.output / shard.file
        if part.is_done(shard.file):
            return
        done = sum(size for file, size in self._sizes.items() if part.is_done(file))
        weights, sparsity = [part.weights[key] for key in shard.keys], SparsityTally()
        survival = SurvivalTally()
        encoded = _encode_ahead(list(filter(_is_encoded, weights)), self._encode)
        with synced_while_written(path), self._format.writer(path, weights) as add:
            for planned in weights:
                weight, tensors, tally = (
                    next(encoded) if _is_encoded(planned) else self._copy(planned)
                )
                sample = tensors.pop(sample_key(weight), None)
                if weight.key in self._adapted and (sample or not weight.codec):
                    self._add_survival(weight, sample, survival)
                if weight.action != "tie" or not self._tensors.equal(weight.key, weight.bundle):
                    add(weight, self._format.outputs(weight, tensors))
                sparsity.merge(tally)
                done += weight.numel
                yield Event(
                    stage="quantize",
                    message=weight.module or weight.key,
                    done=done,
                    total=sum(self._sizes.values()),
                )
        receipt = Receipt(self._format.read_back(path), sparsity, survival)
        part.mark_done(shard.file, receipt, [path], synced=True)

    def _encode(self, weight: Weight) -> Encoded:
        tally = SparsityTally()
        if not weight.codec:
            return self._copy(weight, tally)
        threads, recipe = self._threads // (2 if _two_fit(weight) else 1), self._part.plan.recipe
        if recipe.imatrix and weight.key in self._importance.infos:
            importance = self._importance.read(weight.key)
            tensors = self._encoder.weighted(weight, importance, tally, threads)
        elif not recipe.solves:
            tensors = self._encoder.nearest(weight, tally, threads)
        elif self._encoder.revised(weight).codec:
            tally.add_if_sparse(self._encoder.read(weight))
            suffixes = sorted(self._format.codec(weight).shapes(*weight.matrix))
            keys = (stored_key(weight.key, suffix) for suffix in suffixes)
            tensors = {key: Chunked.of(self._solved.read(key)) for key in keys}
            if (key := sample_key(weight)) in self._solved.infos:
                tensors[key] = Chunked.of(self._solved.read(key))
        # Checked after rounding, which finds the peak without another read.
        if not self._encoder.revised(weight).codec:
            return self._copy(weight)
        return weight, tensors, tally

    def _copy(self, weight: Weight, tally: SparsityTally | None = None) -> Encoded:
        """Copy a dense weight: in chunks, or whole if there is a `tally` to count its zeros."""
        weight, chunks = self._encoder.revised(weight), self._tensors.chunks(weight.key)
        if tally:
            values = checked_cast(self._tensors.read(weight.key), weight.dtype, weight.key)
            tally.add_if_sparse(values.T if weight.transposed else values)
            return weight, {weight.key: Chunked.of(values)}, tally
        # An unused tensor may be a mask of infinities, and nothing of ours computes with it.
        if weight.role != "unused":
            chunks = checked_chunks(chunks, weight.numel, weight.dtype, weight.key)
        info = TensorInfo(weight.shape, weight.dtype)
        return weight, {weight.key: Chunked(info, chunks)}, SparsityTally()

    def _add_survival(
        self, weight: Weight, sample: Chunked | None, survival: SurvivalTally
    ) -> None:
        """Measure the adapter's survival. A weight with no `sample` is only cast."""

        def pick(values: torch.Tensor) -> torch.Tensor:
            matrix = (values.mT if weight.transposed else values).reshape(weight.matrix)
            return matrix[:, sampled_columns(weight.matrix[1])]

        tensors = unsplit(self._tensors)
        assert isinstance(tensors, Merged)
        base, merged = tensors.before_and_after(weight.key, pick)
        written = next(iter(sample.chunks)) if sample else merged.to(TORCH_DTYPES[weight.dtype])
        survival.add(base, merged, written)

    @cached_property
    def _solved(self) -> Safetensors:
        repo = FolderRepo(self._part.solved)
        files = [name for name in repo.files if name.endswith(".safetensors")]
        return Safetensors(repo, {k: e for f in files for k, e in read_header(repo, f).items()})

    @cached_property
    def _importance(self) -> Safetensors:
        repo = FolderRepo(self._part.folder)
        return Safetensors(repo, read_header(repo, IMPORTANCE))


def _is_encoded(weight: Weight) -> bool:
    """These are prepared on other threads. The rest is copied in chunks as it is written."""
    layer = weight.linear and len(weight.shape) == 2 and weight.action == "keep"
    return layer or weight.action == "quantize"


def _two_fit(weight: Weight) -> bool:
    return 2 * weight.numel <= _IN_FLIGHT


def _encode_ahead(
    weights: Sequence[Weight], encode: Callable[[Weight], Encoded]
) -> Iterator[Encoded]:
    """Encode in order, on other threads, so that reading, rounding and writing overlap."""
    pending: deque[tuple[int, Future[Encoded]]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for weight in weights:
            # Two run at once. If they are small, two more are queued, so that no thread idles.
            size = weight.numel // 2 if _two_fit(weight) else weight.numel
            while pending and sum(held for held, _ in pending) + size > _IN_FLIGHT:
                yield pending.popleft()[1].result()
            pending.append((size, pool.submit(encode, weight)))
        while pending:
            yield pending.popleft()[1].result()
