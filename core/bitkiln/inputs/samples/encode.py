"""One passage, pair, picture or clip as a model's arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats.reading.source import Model
from bitkiln.inputs.text.render import chat_text
from bitkiln.inputs.text.windows import WINDOW, check_tokens
from bitkiln.model.pooling import Pooling
from bitkiln.records import tasks
from bitkiln.records.errors import BitkilnError

QUESTION = "Describe this picture."
_ANY_ANSWER = (
    "The picture shows one main subject near the middle, against a simpler background. The light "
    "comes from one side, and the colours and the smaller details are easy to make out."
)
_PROMPT_SIDE = 512
_MASK_EVERY = 7

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Sample:
    inputs: Inputs
    """A batch of one."""
    counted: Tensor | None = None
    """The positions whose outputs matter, where not all do."""


class SampleEncoder:
    """Prepares inputs as the library that runs `source` does."""

    def __init__(self, source: Model) -> None:
        assert source.task
        self.task, self._source, self._beside = source.task, source, source.beside

    @cached_property
    def pooling(self) -> Pooling:
        pooling, beside = Pooling(), self._beside
        for kind, folder in beside.modules:
            config = beside.json(f"{folder}config.json")
            pooling.add(kind, config, lambda at=folder: beside.weights(at))  # type: ignore[misc]
        return pooling

    @cached_property
    def prompts(self) -> tuple[str, str]:
        """What an embedding model wants before a query, and before a document."""
        settings = self._beside.json("config_sentence_transformers.json")
        prompts = settings.get("prompts") or {}
        usual = prompts.get(settings.get("default_prompt_name")) or ""
        named = (prompts[name] for name in ("document", "passage", "corpus") if prompts.get(name))
        return prompts.get("query") or usual, next(named, usual)

    @property
    def rate(self) -> int:
        return int(self._beside.processor.sampling_rate)

    def passage(self, text: str, query: bool = False) -> Sample:
        if self.task is not tasks.EMBEDDING:
            return self._tokens(text)
        prompt = self.prompts[0 if query else 1]
        inputs = self._tokens(prompt + text).inputs
        counted = torch.ones(inputs["input_ids"].shape[1], dtype=torch.bool)
        if prompt and not self.pooling.includes_prompt:
            ids = self._tokens(prompt).inputs["input_ids"][0].tolist()
            length = len(ids) - (ids[-1] in self._beside.tokenizer.all_special_ids)
            counted[: min(length, len(counted) - 1)] = False
        return Sample(inputs, counted)

    def masked(self, text: str) -> Sample:
        """A passage with every seventh token masked."""
        sample = self._tokens(text)
        assert sample.counted is not None
        places = sample.counted.nonzero()[:, 0]
        hidden = torch.zeros_like(sample.counted)
        hidden[places[min(len(places), _MASK_EVERY) // 2 :: _MASK_EVERY]] = True
        ids = sample.inputs["input_ids"].masked_fill(hidden, self._beside.tokenizer.mask_token_id)
        return Sample(sample.inputs | {"input_ids": ids}, hidden)

    def pair(self, query: str, passage: str) -> Sample:
        if self.task is tasks.ENTAILMENT:
            return self._tokens(passage, query)
        if self.task is not tasks.REWARD:
            return self._tokens(query, passage)
        turns = [{"role": "user", "content": query}, {"role": "assistant", "content": passage}]
        chat = chat_text(turns, self._beside.tokenizer)
        return self._tokens(chat or f"{query}\n\n{passage}", add_special_tokens=not chat)

    def picture(self, picture: Any, text: str = "") -> Sample:
        """`text` is for a model that matches pictures with texts."""
        processor = self._beside.processor
        if self.task is not tasks.IMAGE_MATCHING:
            reader = getattr(processor, "image_processor", processor)
            return Sample(_tensors(reader(images=picture, return_tensors="pt")))
        # SigLIP was trained on padded text, and reads its last position.
        fit = {"padding": "max_length", "truncation": True, "max_length": self._longest}
        return Sample(
            _tensors(processor(text=[text], images=[picture], return_tensors="pt", **fit))
        )

    def picture_prompt(self, picture: Any, answer: str, question: str = QUESTION) -> Sample:
        """A question about the picture, and its answer, whose tokens are those that count."""
        processor, answer = self._beside.processor, answer or _ANY_ANSWER
        prompt = self.picture_question(question)
        answer = answer if prompt[-1:].isspace() else f" {answer}"
        # Tiles would multiply the time, by 17 for SmolVLM.
        (small := picture.copy()).thumbnail((_PROMPT_SIDE, _PROMPT_SIDE))
        tiles = hasattr(processor.image_processor, "do_image_splitting")
        inputs = self.with_picture(
            prompt + answer, small, **{"do_image_splitting": False} if tiles else {}
        )
        counted = torch.zeros(inputs["input_ids"].shape[1], dtype=torch.bool)
        counted[-len(processor.tokenizer(answer, add_special_tokens=False).input_ids) - 1 : -1] = (
            True
        )
        return Sample(inputs, counted)

    def picture_question(self, question: str) -> str:
        processor = self._beside.processor
        if not processor.chat_template:
            return f"{processor.image_token}{question}\n"
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        return str(processor.apply_chat_template([turn], add_generation_prompt=True))

    def with_picture(self, text: str, picture: Any, **options: Any) -> Inputs:
        processor = self._beside.processor
        if text.startswith(processor.tokenizer.bos_token or "\0"):
            options["add_special_tokens"] = False
        return _tensors(processor(text=[text], images=[picture], return_tensors="pt", **options))

    def clip(self, samples: Any) -> Sample:
        features = self._beside.processor(samples, sampling_rate=self.rate, return_tensors="pt")
        return Sample(_tensors(features))

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self._beside.json("sentence_bert_config.json")

    @cached_property
    def _longest(self) -> int:
        config = self._source.skeleton.config.get_text_config()
        # RoBERTa's positions start at two, and its tokenizer may state no limit.
        positions = getattr(config, "max_position_embeddings", None) or WINDOW
        positions -= 2 * ("roberta" in config.model_type)
        own = self._settings.get("max_seq_length") or self._beside.tokenizer.model_max_length
        return int(min(own, positions, WINDOW))

    def _tokens(self, *texts: str, **options: Any) -> Sample:
        if self._settings.get("do_lower_case"):
            texts = tuple(text.lower() for text in texts)
        encoded = self._beside.tokenizer(
            *texts,
            truncation=True,
            max_length=self._longest,
            return_special_tokens_mask=True,
            return_tensors="pt",
            **options,
        )
        inputs = _tensors(encoded)
        if not inputs["input_ids"].numel():
            raise BitkilnError(f"The tokenizer makes nothing of {texts[0][:40]!r}. Leave it out.")
        check_tokens(inputs["input_ids"], self._source.skeleton)
        return Sample(inputs, inputs.pop("special_tokens_mask")[0] == 0)


def _tensors(encoded: Mapping[str, Any]) -> Inputs:
    return {name: value for name, value in encoded.items() if isinstance(value, Tensor)}


def stacked(samples: Sequence[Sample], device: torch.device | None = None) -> Inputs:
    names = samples[0].inputs
    return {name: torch.cat([s.inputs[name] for s in samples]).to(device) for name in names}


def for_model(inputs: Inputs, model: Any) -> Inputs:
    """The inputs, on a loaded model's device and in its dtype."""
    return {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }


def same_shapes(samples: Sequence[Sample], most: int) -> list[list[int]]:
    """The samples' indices, in batches that need no padding."""
    alike: dict[object, list[int]] = {}
    for number, sample in enumerate(samples):
        alike.setdefault(tuple(t.shape for t in sample.inputs.values()), []).append(number)
    return [own[at : at + most] for own in alike.values() for at in range(0, len(own), most)]


def trimmed(samples: Sequence[Sample], tokens: int) -> list[Inputs]:
    """Batch texts of similar length and truncate them, as padding would skew the statistics."""
    batches: list[list[Sample]] = []
    length = 0
    for sample in sorted(samples, key=token_count):
        full = batches and (len(batches[-1]) + 1) * length > tokens
        if not batches or full or token_count(sample) > 1.25 * length:
            batches.append([])
            length = token_count(sample)
        # Keep the closing special token.
        kept = [*range(length - 1), -1]
        batches[-1].append(
            replace(sample, inputs={n: t[:, kept] for n, t in sample.inputs.items()})
        )
    # Attention gradients are taken on the first batch only, so the largest goes first.
    return sorted(map(stacked, batches), key=lambda batch: -batch["input_ids"].numel())


def token_count(sample: Sample) -> int:
    return sample.inputs["input_ids"].shape[1]
