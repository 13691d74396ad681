"""Transcription, and the word error rate between transcripts."""

import re
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.reading.source import Model
from bitkiln.inputs.samples.encode import Inputs, Sample, same_shapes, stacked
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk.stream import HELD_BYTES, Stream
from bitkiln.records.events import Event

_MOST_TOKENS = 224
_AT_ONCE = 4
# Not the whole file, which could name a decoding method to fetch from the Hub.
_SETTINGS = re.compile(
    r"\w+_token_id|\w*suppress_tokens|\w+_to_id|is_multilingual|forced_decoder_ids"
)
# Chinese, Japanese and Thai are counted by the character.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")


def transcribe(
    source: Model, settings: Model, samples: Sequence[Sample], device: torch.device, stage: str
) -> Generator[Event, None, list[Tensor]]:
    """Each clip's tokens, with the prompt and the end. `settings` is the original."""
    stream = Stream(Skeleton(source.config, code=source.code), source.tensors, device, HELD_BYTES)
    found: dict[int, Tensor] = {}
    for batch in same_shapes(samples, _AT_ONCE):
        yield Event(
            stage=stage,
            message=f"transcribing clip {batch[0] + 1} of {len(samples)}",
            done=0,
            total=1,
        )
        inputs = stacked([samples[number] for number in batch], device)
        found |= zip(batch, generate(stream.model, settings, inputs), strict=True)
    return [found[number] for number in range(len(samples))]


@torch.no_grad()
def generate(model: Any, settings: Model, inputs: Inputs) -> list[Tensor]:
    """Decode greedily."""
    config = type(model.generation_config).from_model_config(model.config)
    named = config.to_dict() | settings.beside.json("generation_config.json")
    model.generation_config = config = type(config)(
        **{name: value for name, value in named.items() if _SETTINGS.fullmatch(name)},
        max_length=min(_MOST_TOKENS, getattr(model.config, "max_target_positions", _MOST_TOKENS)),
        return_dict_in_generate=True,
    )
    if model.config.model_type == "whisper":
        # Else it runs its encoder once more, to find the language.
        heard = model.get_encoder()(inputs["input_features"])
        rows = model.generate(encoder_outputs=heard, force_unique_generate_call=True).sequences
    else:
        rows = model.generate(**inputs).sequences
    ended = torch.isin(rows, torch.tensor(config.eos_token_id, device=rows.device))
    ended[:, 0], ended[:, -1] = False, True
    ends = ended.int().argmax(1).tolist()
    return [row[: end + 1].cpu() for row, end in zip(rows, ends, strict=True)]


def following(sample: Sample, tokens: Tensor, tokenizer: Any) -> Sample:
    """The clip with a transcript for teacher forcing. Its prompt is not scored."""
    counted = ~torch.isin(tokens[1:], torch.tensor(tokenizer.all_special_ids))
    counted[-1] = True
    return Sample(sample.inputs | {"decoder_input_ids": tokens[None, :-1]}, counted)


def word_error(expected: Sequence[str], found: Sequence[str]) -> float:
    """Edits for each expected word, without regard to letter case and punctuation."""
    pairs = [(_words(one), _words(other)) for one, other in zip(expected, found, strict=True)]
    return sum(_edits(*pair) for pair in pairs) / max(sum(len(words) for words, _ in pairs), 1)


def _words(text: str) -> list[str]:
    import regex

    return _WORD.findall(regex.sub(r"\p{P}", "", text.casefold().replace("-", " ")))


def _edits(expected: list[str], found: list[str]) -> int:
    row = list(range(len(found) + 1))
    for number, word in enumerate(expected, 1):
        above, row = row, [number]
        for at, other in enumerate(found):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[-1] + 1))
    return row[-1]
