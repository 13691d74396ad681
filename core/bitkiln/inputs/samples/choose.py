"""Which inputs a model is calibrated and measured on: the user's, or else the default ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from bitkiln.inputs.media import decode, defaults
from bitkiln.inputs.media.files import MOST_FILES, MediaFile, spread
from bitkiln.inputs.samples import counts
from bitkiln.inputs.samples.encode import (
    Inputs,
    Sample,
    SampleEncoder,
    same_shapes,
    stacked,
    token_count,
    trimmed,
)
from bitkiln.inputs.text import passages, windows
from bitkiln.inputs.text.corpus import Corpus, default_corpus
from bitkiln.records import tasks
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tasks import Task

_BATCH_TOKENS = 2048
_BATCH_PICTURES = 8
_SHORT_PASSAGE = 8
_HELD_OUT = 4


@dataclass(frozen=True)
class Samples:
    items: list[Sample]
    description: str
    """Such as "128 passages of notes.txt"."""
    credit: str = ""
    candidates: int = 0
    """How many consecutive items belong to one query."""


def takes_samples(task: Task | None, corpus: Corpus) -> bool:
    """Whether the task needs samples, rather than windows of text."""
    if task is tasks.VISION_LANGUAGE and corpus.media:
        return True
    if task and task.reads != "text":
        return True
    corpus.require_text()
    return False


def for_measuring(encoder: SampleEncoder, corpus: Corpus) -> Samples:
    task = encoder.task
    if task.reads == "audio":
        clips = decode.clips(corpus.files("audio"), encoder.rate, counts.measured(task))
        return _clips(encoder, clips, corpus.label)
    if task.reads in ("pictures", "text"):
        return _pictures(encoder, corpus, counts.measured(task))
    return _texts(encoder, corpus, counts.measured(task))


def held_out(encoder: SampleEncoder, corpus: Corpus) -> Samples:
    """The recordings that a job measures on, since there are no default ones."""
    used, rest = _split_clips(encoder, corpus)
    seen = "no calibration saw" if rest else "calibration also saw"
    return _clips(encoder, rest or used, f"{corpus.label} that {seen}")


def for_calibration(
    encoder: SampleEncoder, corpus: Corpus, tokens: int
) -> tuple[list[Inputs], str]:
    """Batches, and a description of them. Text batches hold about `tokens` in all."""
    task = encoder.task
    if task.reads == "audio":
        found = _clips(encoder, _split_clips(encoder, corpus)[0], corpus.label)
        return [sample.inputs for sample in found.items], found.description
    if task.reads in ("pictures", "text"):
        found = _pictures(encoder, corpus, counts.calibrated(task, tokens))
        size = _BATCH_PICTURES if task.reads == "pictures" else 1
        batches = [[found.items[n] for n in own] for own in same_shapes(found.items, size)]
        return [stacked(batch) for batch in batches], found.description
    found = _texts(encoder, corpus, tokens // _SHORT_PASSAGE)
    if (given := sum(map(token_count, found.items))) < windows.FEWEST_TOKENS:
        raise BitkilnError(
            f"{corpus.name} has only {given} tokens. Give at least {windows.FEWEST_TOKENS}, and "
            f"for a good result {tokens:,}."
        )
    items = spread(found.items, max(len(found.items) * tokens // given, 1))
    return trimmed(items, _BATCH_TOKENS), _counted(len(items), task.reads, corpus.label)


def _texts(encoder: SampleEncoder, corpus: Corpus, count: int) -> Samples:
    task = encoder.task
    corpus.require_text()
    if task.reads == "pairs":
        candidates = passages.CANDIDATES if task.gives == "scores" else 2
        groups = passages.pairs(corpus, max(count // passages.CANDIDATES, 1), candidates)
        items = [encoder.pair(*pair) for group in groups for pair in group]
        return Samples(
            items, _counted(len(items), "pairs", corpus.label), candidates=len(groups[0])
        )
    items = [
        encoder.masked(text)
        if task is tasks.MASKED_WORDS
        else encoder.passage(text, number % 2 > 0)
        for number, text in enumerate(passages.passages(corpus, count))
    ]
    return Samples(items, _counted(len(items), "passages", corpus.label))


def _pictures(encoder: SampleEncoder, corpus: Corpus, count: int) -> Samples:
    files: Sequence[MediaFile]
    if corpus.part:
        files, name = defaults.default_pictures(corpus.part)[:count], defaults.NAME
    else:
        files, name = spread(corpus.files("pictures"), count), corpus.label
    views = count // len(files) if corpus.part else 1
    shown = [
        (p, file.caption) for file in files for p in defaults.crops(decode.picture(file), views)
    ]
    if encoder.task is tasks.VISION_LANGUAGE:
        items = [encoder.picture_prompt(*pair) for pair in shown]
    elif encoder.task is tasks.IMAGE_MATCHING:
        texts = passages.passages(default_corpus(corpus.part or "calibration"), MOST_FILES)
        spare = cycle(texts)
        items = [encoder.picture(picture, caption or next(spare)) for picture, caption in shown]
    else:
        items = [encoder.picture(picture) for picture, _ in shown]
    what = _counted(len(items), "views" if views > 1 else "pictures", name)
    return Samples(items, what, defaults.CREDIT if corpus.part == "measure" else "")


def _split_clips(encoder: SampleEncoder, corpus: Corpus) -> tuple[list[Any], list[Any]]:
    """The clips to calibrate on, and every fourth one, held out for measuring."""
    count = counts.calibrated(encoder.task) + counts.measured(encoder.task)
    clips = decode.clips(corpus.files("audio"), encoder.rate, count)
    used = [clip for number, clip in enumerate(clips) if number % _HELD_OUT != 1]
    return used, clips[1::_HELD_OUT]


def _clips(encoder: SampleEncoder, clips: list[Any], name: str) -> Samples:
    return Samples([encoder.clip(clip) for clip in clips], _counted(len(clips), "clips", name))


def _counted(count: int, things: str, name: str) -> str:
    return f"{count:,} {things if count > 1 else things[:-1]} from {name}"
