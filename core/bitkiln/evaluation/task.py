"""Measuring a model on its own task, one block at a time."""

import math
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bitkiln.evaluation import transcripts
from bitkiln.evaluation.as_run import as_ranked
from bitkiln.evaluation.bookmark import Bookmark
from bitkiln.evaluation.outputs import Tally, drop_unsaved_pooler, result
from bitkiln.evaluation.score import measuring_notes, walk_together
from bitkiln.evaluation.summary import summarized
from bitkiln.formats.reading.source import Model
from bitkiln.inputs.samples.choose import Samples
from bitkiln.inputs.samples.encode import SampleEncoder, same_shapes, stacked
from bitkiln.model.walk.replay import BatchState, Replay, StopPass
from bitkiln.records import tasks
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Event
from bitkiln.records.results.quality import Quality

_AT_ONCE = 8


def score_task(
    original: Model,
    others: Sequence[Model],
    samples: Samples,
    device: torch.device,
    bookmark: Bookmark | None = None,
) -> Generator[Event, None, list[Quality]]:
    """Inputs, pooling and decoding are the original's, since a quant may come without them."""
    encoder, items, config = SampleEncoder(original), samples.items, original.skeleton.config
    task, heard, bookmark = encoder.task, [], bookmark or Bookmark()
    if task is tasks.TRANSCRIPTION:
        for number, source in enumerate((original, *others)):
            listen = partial(transcripts.transcribe, source, original, items, device, "measure")
            clips = yield from bookmark.once(f"heard {number}", listen)
            heard.append([tokens.cpu() for tokens in clips])
        tokenizer = original.beside.tokenizer
        items = [transcripts.following(*p, tokenizer) for p in zip(items, heard[0], strict=True)]
    # A decoder with no padding token takes its texts one at a time.
    alone = task.reads == "audio" or getattr(config, "pad_token_id", 0) is None
    batches = same_shapes(items, 1 if alone else _AT_ONCE)
    inputs = [stacked([items[number] for number in batch], device) for batch in batches]
    replays, states, layers = yield from walk_together(
        [original, *map(as_ranked, others)], inputs, device, bookmark
    )
    for replay, source in zip(replays, [original, *others], strict=True):
        drop_unsaved_pooler(replay.skeleton.module, source)
    tallies = [Tally(task) for _ in others]
    for at, batch in enumerate(batches):
        yield Event(
            stage="measure",
            message=f"batch {at + 1} of {len(batches)}",
            done=1 + 0.3 * at / len(batches),
            total=1.3,
        )
        first, *rest = (
            _output(replay, own[at], bare=task is tasks.EMBEDDING)
            for replay, own in zip(replays, states, strict=True)
        )
        for row, number in enumerate(batch):
            expected = result(encoder, config, first, row, items[number])
            for tally, output in zip(tallies, rest, strict=True):
                tally.add(number, expected, result(encoder, config, output, row, items[number]))
    qualities = []
    for number, (other, tally) in enumerate(zip(others, tallies, strict=True)):
        quality = Quality(
            kind=task.name,
            layers=layers[number],
            notes=measuring_notes(other),
            inputs=samples.description,
            credit=samples.credit,
        )
        quality = tally.quality(quality, samples.candidates)
        if task.gives == "transcripts":
            sides = (heard[0], heard[number + 1]) if heard else tally.sides()
            decode = partial(original.beside.tokenizer.decode, clean_up_tokenization_spaces=False)
            # CTC's padding separates repeated letters, so it may not be dropped first.
            texts = ([decode(t, skip_special_tokens=bool(heard)) for t in side] for side in sides)
            quality = replace(quality, word_error=transcripts.word_error(*texts))
        if not (tally.finite and math.isfinite(quality.loss[1])):
            name = other.checkpoint.repo.name
            raise BitkilnError(f"{name} or its original gives NaN on {samples.description}.")
        qualities.append(summarized(quality))
    return qualities


def _output(replay: Replay, state: BatchState, bare: bool) -> Any:
    """`bare` leaves out the head, which an embedding model may have been saved with."""
    if not bare:
        return replay.output(state)
    found = []

    def stop(module: object, args: object, output: Any) -> None:
        found.append(output)
        raise StopPass

    with replay.skeleton.module.base_model.register_forward_hook(stop), suppress(StopPass):
        replay.output(state)
    return found[0]
