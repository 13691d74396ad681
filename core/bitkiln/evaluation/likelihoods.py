"""The likelihoods of many continuations, by the one-block walk."""

from collections.abc import Callable, Iterator, Sequence

import torch

from bitkiln.formats.reading.source import Model
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.replay import BatchState, Replay

Pair = tuple[list[int], list[int]]
"""The tokens of a context, and of its continuation."""
Likelihood = tuple[float, bool]
"""The continuation's log probability, and whether greedy decoding would give it."""

_BATCH_TOKENS = 512
# Hidden states that one walk holds: half a gigabyte.
_WALK_VALUES = 1 << 27


def likelihoods(
    source: Model, pairs: Sequence[Pair], device: torch.device, progress: Callable[[float], None]
) -> list[Likelihood]:
    replay = Replay(Skeleton(source.config, code=source.code), source.tensors, device)
    config = source.skeleton.config.get_text_config(decoder=True)
    longest = getattr(config, "max_position_embeddings", None) or 1 << 30
    # Choices of one token each, such as A to D, have the same input.
    askers: dict[tuple[int, ...], list[int]] = {}
    for number, (context, continuation) in enumerate(pairs):
        askers.setdefault(tuple((context + continuation)[-longest - 1 : -1]), []).append(number)
    batches = list(_batches(sorted(askers, key=len, reverse=True)))
    step = max(_WALK_VALUES // (config.hidden_size * max(_BATCH_TOKENS, len(batches[0][0]))), 1)
    found: list[Likelihood] = [(0, False)] * len(pairs)
    for start in range(0, len(batches), step):
        own = batches[start : start + step]
        # No token attends to the padding after it.
        rows = ([[*row, *[0] * (len(batch[0]) - len(row))] for row in batch] for batch in own)
        states = [BatchState({"input_ids": torch.tensor(ids, device=device)}) for ids in rows]
        for index in range(len(replay.blocks)):
            progress((start + len(own) * index / len(replay.blocks)) / len(batches))
            with replay.loaded(index):
                states[:] = map(replay.step, states)
        for batch, state in zip(own, states, strict=True):
            for row, logits in zip(batch, replay.logits(state), strict=True):
                for number in askers[row]:
                    wanted = torch.tensor(pairs[number][1][-len(row) :], device=device)
                    scores = logits[len(row) - len(wanted) : len(row)].log_softmax(-1)
                    greedy = torch.equal(scores.argmax(-1), wanted)
                    found[number] = scores.gather(1, wanted[:, None]).sum().item(), greedy
    return found


def _batches(rows: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    """`rows` are sorted, the longest first."""
    start = 0
    while start < len(rows):
        count = max(_BATCH_TOKENS // len(rows[start]), 1)
        yield rows[start : (start := start + count)]
