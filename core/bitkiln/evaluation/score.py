"""Running an original and its quantized forms side by side, one block at a time."""

import math
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import astuple
from itertools import accumulate

import torch
from torch import Tensor

from bitkiln.evaluation.bookmark import Bookmark
from bitkiln.evaluation.summary import summarized
from bitkiln.formats.reading.source import Model
from bitkiln.inputs.text.subjects import SUBJECTS
from bitkiln.inputs.text.windows import WINDOW, model_inputs
from bitkiln.model.names import natural_order
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.replay import BatchState, Replay
from bitkiln.numerics.metrics import Divergence, RelativeError
from bitkiln.planning.rehearsal.verdicts import walk_notes
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Event
from bitkiln.records.results.quality import LayerError, Quality
from bitkiln.storage.tensors.source import TensorSource

_BLOCK = re.compile(r".*?\.\d+(?=\.)")
# Every source's chunks are a multiple of this, so two sources' pieces line up.
_PIECE = 1 << 18

_FEWEST_OF_A_SUBJECT, _POSITION_RUNS = 64, 8

Layers = tuple[LayerError, ...]


def walk_together(
    sources: Sequence[Model],
    inputs: Sequence[dict[str, Tensor]],
    device: torch.device,
    bookmark: Bookmark,
) -> Generator[Event, None, tuple[list[Replay], list[list[BatchState]], list[Layers]]]:
    """Take every batch through every block. The first source is the original, and runs once.

    Returns each source's replay and states, and the errors of each other source's blocks.
    """
    replays: list[Replay] = []
    for source in sources:
        replays.append(Replay(Skeleton(source.config, code=source.code), source.tensors, device))
        replays[-1].share_weights(replays[0])
    first = replays[0]
    states = [[BatchState(batch) for batch in inputs] for _ in replays]
    layers: list[list[LayerError]] = [[] for _ in sources[1:]]
    start, total = 0, len(first.blocks) * 1.3
    if "walk" in bookmark.values:
        start, sides, errors = bookmark.values["walk"]
        states = [[BatchState(**batch) for batch in side] for side in sides]
        layers = [[LayerError(*layer) for layer in found] for found in errors]
    for index, block in list(enumerate(first.blocks))[start:]:
        bookmark.begin()
        yield Event(
            stage="measure",
            message=f"block {index + 1} of {len(first.blocks)}",
            done=index,
            total=total,
        )
        for replay, batches in zip(replays, states, strict=True):
            with replay.loaded(index):
                batches[:] = map(replay.step, batches)
        for found, replay, batches in zip(layers, replays[1:], states[1:], strict=True):
            error = RelativeError()
            for mine, theirs in zip(batches, states[0], strict=True):
                error.add_tokens(replay.hidden(mine, index), first.hidden(theirs, index))
            found.append(LayerError(block, error.value))
        sides = [[vars(batch) for batch in side] for side in states]
        bookmark.keep("walk", (index + 1, sides, [list(map(astuple, found)) for found in layers]))
        bookmark.share = (index + 1) / total
    bookmark.begin()
    return replays, states, [tuple(found) for found in layers]


def score_text(
    original: Model,
    others: Sequence[Model],
    windows: Tensor,
    device: torch.device,
    bookmark: Bookmark | None = None,
    subjects: Tensor | None = None,
) -> Generator[Event, None, list[Quality]]:
    """`subjects` are those of the windows' tokens."""
    start = [model_inputs(window, original.skeleton) for window in windows.to(device).split(1)]
    replays, states, layers = yield from walk_together(
        [original, *others], start, device, bookmark or Bookmark()
    )
    first, total = replays[0], len(replays[0].blocks) * 1.3
    divergences = [Divergence() for _ in others]
    for number, state in enumerate(states[0]):
        done = len(first.blocks) * (1 + 0.3 * number / len(start))
        yield Event(
            stage="measure", message=f"window {number + 1} of {len(start)}", done=done, total=total
        )
        tokens = state.inputs.get("decoder_input_ids", state.inputs["input_ids"])[0]
        for rows in first.logit_rows(len(tokens)):
            expected = first.logits(state, rows)[0]
            for divergence, replay, batches in zip(
                divergences, replays[1:], states[1:], strict=True
            ):
                found = replay.logits(batches[number], rows)[0]
                divergence.add(expected, found, tokens[rows.start :], goes_on=rows.start > 0)
    return [_quality(*row, subjects) for row in zip(divergences, layers, others, strict=True)]


def _by_subject(divergence: Divergence, subjects: Tensor | None) -> dict[str, float] | None:
    kl = torch.stack(divergence.windows)
    if subjects is None or subjects.shape != kl.shape:
        return None
    # A position's KL is about the token that follows it.
    own = {name: kl[:, :-1][subjects[:, 1:] == n] for n, name in enumerate(SUBJECTS.values())}
    return {name: kl.mean().item() for name, kl in own.items() if len(kl) >= _FEWEST_OF_A_SUBJECT}


def _by_position(divergence: Divergence) -> tuple[tuple[int, float], ...] | None:
    means = torch.stack(divergence.windows).mean(0)
    runs = means.tensor_split(_POSITION_RUNS) if len(means) > WINDOW else ()
    return (
        tuple(zip(accumulate(map(len, runs)), (run.mean().item() for run in runs), strict=True))
        or None
    )


def _quality(
    divergence: Divergence, layers: Layers, other: Model, subjects: Tensor | None
) -> Quality:
    per_token = divergence.per_token
    kl, top1 = divergence.mean, divergence.agreement
    if not math.isfinite(kl):
        raise BitkilnError(f"{other.checkpoint.repo.name} or its original gives NaN on this text.")
    quality = Quality(
        kind="text",
        layers=layers,
        kl=kl,
        kl_error=divergence.standard_error,
        kl_p99=per_token.quantile(0.99).item(),
        top1=top1,
        perplexity=divergence.perplexity(1),
        original_perplexity=divergence.perplexity(0),
        tokens=len(per_token),
        windows=len(divergence.windows),
        by_subject=_by_subject(divergence, subjects),
        by_position=_by_position(divergence),
        notes=measuring_notes(other),
    )
    return summarized(quality)


def measuring_notes(other: Model) -> tuple[str, ...]:
    notes = walk_notes(other.skeleton)
    if other.checkpoint.rounds_activations:
        notes.append(
            "The figures cover the rounding of weights. They do not include the rounding of "
            "activations that this format adds at run time."
        )
    return tuple(notes)


def score_weights(
    original: TensorSource, other: TensorSource, keys: Sequence[str]
) -> Generator[Event, None, Quality]:
    whole = RelativeError()
    blocks: dict[str, RelativeError] = {}
    for number, key in enumerate(sorted(keys, key=natural_order)):
        yield Event(stage="measure", message=key, done=number, total=len(keys))
        error = RelativeError()
        for found, expected in zip(_pieces(other, key), _pieces(original, key), strict=True):
            error.add(found, expected)
        name = block[0] if (block := _BLOCK.match(key)) else key.removesuffix(".weight")
        for total in (whole, blocks.setdefault(name, RelativeError())):
            total.error += error.error
            total.size += error.size
    layers = tuple(LayerError(name, error.value) for name, error in blocks.items())
    return summarized(Quality(kind="weights", layers=layers, weight_error=whole.value))


def _pieces(tensors: TensorSource, key: str) -> Iterator[Tensor]:
    return (piece for chunk in tensors.chunks(key) for piece in chunk.split(_PIECE))
