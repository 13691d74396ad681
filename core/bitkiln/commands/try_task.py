"""Trying a model that writes no text: its similarities, scores, labels or transcript."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitkiln.evaluation import transcripts
from bitkiln.evaluation.outputs import drop_unsaved_pooler, result
from bitkiln.formats.reading.source import Model
from bitkiln.inputs.media import decode, defaults
from bitkiln.inputs.media.files import MediaFile
from bitkiln.inputs.samples.encode import Sample, SampleEncoder, for_model
from bitkiln.records import tasks
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError

_SHOWN = 5
_MOST_TEXTS = 32
_EXAMPLES = (
    "Air scatters blue light more than red.",
    "The sky was grey all week.",
    "Knead the dough for ten minutes.",
)
_NO_CANDIDATES = (
    "The prompt has no candidates, so it is held against bitkiln's own three sentences. To give "
    "yours, write: query | one | another"
)
_SECOND_TEXT = {
    tasks.ANSWERS: "a question, and then the text that answers it",
    tasks.ENTAILMENT: "a text, and then a claim about it",
}


@dataclass(frozen=True)
class Trial:
    """One model's inputs, made before any weight is fetched."""

    source: Model
    encoder: SampleEncoder
    samples: list[Sample]
    names: Sequence[str] = ()
    """The names of the samples that are ranked."""

    @property
    def remark(self) -> str:
        return _NO_CANDIDATES * (self.names is _EXAMPLES)

    @classmethod
    def of(cls, source: Model, prompt: str, file: MediaFile | None) -> "Trial":
        encoder = SampleEncoder(source)
        task = encoder.task
        texts = [text.strip() for text in re.split(r"[\n|]", prompt) if text.strip()]
        if len(texts) > _MOST_TEXTS:
            raise BitkilnError(Option("prompt"), f" has over {_MOST_TEXTS} lines. Give fewer.")
        if task.reads == "audio":
            if not file:
                raise BitkilnError(
                    "This model takes audio. Give it a recording as ", Option("file"), "."
                )
            return cls(source, encoder, [encoder.clip(decode.clips([file], encoder.rate, 1)[0])])
        if task.reads == "pictures":
            picture = decode.picture(file or defaults.default_pictures("measure")[0])
            if task is tasks.IMAGE_MATCHING:
                texts = texts if texts[1:] else [*texts, "a cat", "a dog", "a car"]
                return cls(source, encoder, [encoder.picture(picture, t) for t in texts], texts)
            others = defaults.default_pictures("measure") if task.gives == "vectors" else []
            samples = map(encoder.picture, [picture, *map(decode.picture, others)])
            return cls(source, encoder, [*samples], [other.name for other in others])
        first, *rest = texts or [prompt]
        if task in _SECOND_TEXT:
            if not rest:
                advice = f" needs two lines for this model: {_SECOND_TEXT[task]}."
                raise BitkilnError(Option("prompt"), advice)
            pair = (first, " ".join(rest))
            return cls(
                source, encoder, [encoder.pair(*pair[:: 1 if task is tasks.ANSWERS else -1])]
            )
        if task.gives == "labels":
            return cls(source, encoder, [_labelled(encoder, source.beside.tokenizer, prompt)])
        names = rest or _EXAMPLES
        if task.gives == "scores":
            return cls(source, encoder, [encoder.pair(first, text) for text in names], names)
        return cls(
            source, encoder, [encoder.passage(first, True), *map(encoder.passage, names)], names
        )

    @torch.no_grad()
    def answer(self, model: Any) -> str:
        task, config = self.encoder.task, self.source.skeleton.config
        drop_unsaved_pooler(model, self.source)
        batches = [for_model(sample.inputs, model) for sample in self.samples]
        if task is tasks.TRANSCRIPTION:
            return self._text(transcripts.generate(model, self.source, batches[0])[0], True)
        run = model.base_model if task is tasks.EMBEDDING else model
        pairs = zip(batches, self.samples, strict=True)
        found = [result(self.encoder, config, run(**batch), 0, own) for batch, own in pairs]
        if task is tasks.IMAGE_MATCHING:
            pictures, texts = torch.stack(found, 1)
            return _ranked(self.names, torch.cosine_similarity(pictures, texts))
        if task.gives == "vectors":
            return _ranked(self.names, torch.cosine_similarity(found[0], torch.cat(found[1:])))
        if task.gives == "scores":
            return _ranked(self.names, torch.cat(found)[:, 0])
        return self._choices(found[0], config.id2label)

    def _choices(self, logits: Tensor, labels: dict[int, str]) -> str:
        task, sample, best = self.encoder.task, self.samples[0], logits.argmax(-1)
        if task is tasks.CTC:
            return self._text(best, False)
        if task is tasks.ANSWERS:
            return (
                self._text(sample.inputs["input_ids"][0, best[0] : best[1] + 1], True) or "(none)"
            )
        if task is tasks.TAGGING:
            tokens = sample.inputs["input_ids"][0][sample.counted].split(1)
            tags = (labels[number] for number in best.tolist())
            return "\n".join(
                f"{self._text(t, False)}  {tag}" for t, tag in zip(tokens, tags, strict=True)
            )
        chances = logits.softmax(-1)
        # Where several labels can hold, each has a row of its own.
        top = chances[:, 1] if logits[1:].numel() and task is not tasks.MASKED_WORDS else chances[0]
        values, numbers = top.topk(min(_SHOWN, len(top)))
        words = task is tasks.MASKED_WORDS
        return _ranked([self._text(n, False) if words else labels[int(n)] for n in numbers], values)

    def _text(self, tokens: Tensor, plain: bool) -> str:
        options = {"skip_special_tokens": plain, "clean_up_tokenization_spaces": False}
        return str(self.source.beside.tokenizer.decode(tokens.view(-1), **options)).strip()


def _labelled(encoder: SampleEncoder, tokenizer: Any, prompt: str) -> Sample:
    if encoder.task is not tasks.MASKED_WORDS:
        return encoder.passage(prompt)
    sample = encoder.passage(prompt.replace("[MASK]", tokenizer.mask_token))
    masks = sample.inputs["input_ids"][0] == tokenizer.mask_token_id
    if not masks.any():
        raise BitkilnError(Option("prompt"), " needs [MASK] in place of the word to guess.")
    return Sample(sample.inputs, masks)


def _ranked(names: Sequence[str], scores: Tensor) -> str:
    rows = sorted(zip(scores.tolist(), names, strict=True), reverse=True)
    return "\n".join(f"{score:.3f}  {name}" for score, name in rows)
