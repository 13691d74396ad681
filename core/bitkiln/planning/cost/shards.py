"""Splitting the weights into output files."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitkiln.formats.base import Format
from bitkiln.records.limits import GB
from bitkiln.records.plan import Shard, Weight

SHARD_BYTES = 2 * GB
# A shard is uploaded only once it is whole, so a push overlaps more with smaller ones.
_PUSHED_SHARD_BYTES = GB // 2
# The Hub takes about a hundred files in one commit.
_MOST_SHARDS = 80


def split(
    format: Format[Any],
    weights: Sequence[Weight],
    source_bytes: Mapping[str, int],
    disk: float | None = None,
    *,
    pushed: bool = False,
) -> tuple[Shard, ...]:
    """With `disk`, a shard and its source together stay under that, where its bundles allow."""
    bundles: dict[str, list[Weight]] = {}
    for weight in weights:
        if weight.action != "drop":
            bundles.setdefault(weight.bundle or weight.key, []).append(weight)
    usual = min(SHARD_BYTES, _PUSHED_SHARD_BYTES) if pushed else SHARD_BYTES
    largest = max(usual, sum(weight.output_bytes for weight in weights) / _MOST_SHARDS)
    groups: list[list[Weight]] = []
    written = needed = 0
    for bundle in bundles.values():
        writes = sum(weight.output_bytes for weight in bundle)
        needs = writes + sum(source_bytes[weight.key] for weight in bundle)
        full = written + writes > largest or (disk and needed + needs > disk)
        if not groups or (full and format.sharded):
            groups.append([])
            written = needed = 0
        groups[-1] += bundle
        written, needed = written + writes, needed + needs
    return format.shards(groups)
