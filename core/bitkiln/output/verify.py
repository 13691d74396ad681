"""Checking what was written against what a loader will make of the written config."""

from dataclasses import dataclass

from bitkiln.formats.base import failed
from bitkiln.output.survival import check_survival
from bitkiln.part import Part, upload_mark
from bitkiln.records.plan import Shard
from bitkiln.storage.publish.hub import Uploaded
from bitkiln.storage.text_files import write_json


@dataclass(frozen=True)
class Verified:
    tensors: int
    weight_bytes: int
    file_bytes: int
    notes: tuple[str, ...] = ()


def verify(part: Part) -> None:
    """Check the written files against the config, and then write the shard index."""
    places = {shard.file: part.receipt(shard).tensors for shard in part.plan.shards}
    written = {key: info for tensors in places.values() for key, info in tensors.items()}
    if len(written) != sum(map(len, places.values())):
        raise failed("a tensor was written twice")
    notes = part.format.check(part.plan, part.output, written)
    check_survival(part)
    taken = sum(_file_bytes(part, shard) for shard in part.plan.shards)
    if (allowed := part.plan.recipe.size) and taken > allowed:
        raise failed(f"the weight files take {taken:,} bytes, and the size is {allowed:,}")
    size = sum(info.nbytes for info in written.values())
    if name := part.plan.index_file:
        weight_map = {key: file for file, tensors in places.items() for key in tensors}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        write_json(part.output / name, index)
    files = [part.output / name] if name else []
    part.mark_done("verify", Verified(len(written), size, taken, tuple(notes)), files)


def _file_bytes(part: Part, shard: Shard) -> int:
    """The size of a shard's file, even if streaming has already deleted it."""
    uploaded = part.load_mark(upload_mark(shard), Uploaded)
    return uploaded.size if uploaded else (part.output / shard.file).stat().st_size
