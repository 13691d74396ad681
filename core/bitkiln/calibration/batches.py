"""A part's saved inputs, as the batches that calibration runs."""

from collections.abc import Callable, Generator
from itertools import chain

import torch

from bitkiln.evaluation import pictures, transcripts
from bitkiln.inputs.samples.encode import Inputs, Sample
from bitkiln.inputs.saved import calibration_inputs
from bitkiln.inputs.text import windows
from bitkiln.part import Part
from bitkiln.records import tasks
from bitkiln.records.events import Event


def calibration_batches(
    part: Part, size: Callable[[int], int], device: torch.device
) -> Generator[Event, None, list[Inputs]]:
    """`size` says how many windows of a length go into a batch."""
    source, (cut, batches) = part.model, calibration_inputs(part)
    if batches and source.task is tasks.VISION_LANGUAGE:
        batches = yield from pictures.embed_prompts(source, batches, device)
    elif source.task is tasks.TRANSCRIPTION:
        clips, tokenizer = [Sample(batch) for batch in batches], source.beside.tokenizer
        heard = yield from transcripts.transcribe(source, source, clips, device, "calibrate")
        pairs = zip(clips, heard, strict=True)
        batches = [transcripts.following(*pair, tokenizer).inputs for pair in pairs]
    split = () if cut is None else cut.split(size(cut.shape[1]))
    texts = (windows.model_inputs(batch, source.skeleton) for batch in split)
    return [{name: t.to(device) for name, t in batch.items()} for batch in chain(texts, batches)]
