"""Answering one prompt with one model after another."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from bitkiln.commands.load import load_temporary, working_dtype
from bitkiln.commands.temporary_model import TemporaryModel, check_room, open_models
from bitkiln.commands.try_task import Trial
from bitkiln.formats.reading.source import Model
from bitkiln.inputs.media import decode
from bitkiln.inputs.media.files import MediaFile, open_media
from bitkiln.inputs.samples.encode import QUESTION, Inputs, SampleEncoder, for_model
from bitkiln.inputs.text.render import chat_text
from bitkiln.planning.cost.devices import choose_device
from bitkiln.planning.task import measured_task
from bitkiln.records import tasks
from bitkiln.records.access import Access
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError, concerning
from bitkiln.records.events import Emit, Event, ignore
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.comparison import Answer
from bitkiln.storage.hub.waits import shows_waits

MOST_NEW_TOKENS = 2048
_LONGEST_PROMPT = 20_000


@shows_waits
def answer_prompt(
    sources: Sequence[str],
    prompt: str,
    access: Access,
    *,
    recipe: Recipe | None = None,
    max_new_tokens: int = 64,
    device: str = "auto",
    emit: Emit = ignore,
    file: Path | None = None,
) -> list[Answer]:
    """Greedy, so that differences come from the weights. `recipe` holds `load`'s options.

    `file` is a picture or a recording, for a model that takes one.
    """
    recipe = recipe or Recipe(type="none")
    if not isinstance(prompt, str) or not (prompt.strip() or file) or len(prompt) > _LONGEST_PROMPT:
        raise BitkilnError(
            Option("prompt"), f" must be text of 1 to {_LONGEST_PROMPT:,} characters."
        )
    if type(max_new_tokens) is not int or not 0 < max_new_tokens <= MOST_NEW_TOKENS:
        raise BitkilnError(
            Option("max_new_tokens"), f" must be a whole number from 1 to {MOST_NEW_TOKENS}."
        )
    with concerning("file"):
        media = _one_file(file) if file else None
    with ExitStack() as stack:
        options = [*["original"] * (len(sources) - 1), "source"]
        models = open_models(stack, zip(sources, options, strict=True), access, recipe)
        trials = [_trial(model, prompt, media) for model in models]
        for remark in _remarks(models, trials):
            emit(Event(stage="plan", message=remark, notice=True))
        if choose_device(device) == "cpu":
            widest = max(
                working_dtype(m.source.skeleton.dtype, recipe, True).itemsize for m in models
            )
            check_room(models, whole=True, item_bytes=widest)
        answers = []
        for number, (source, model) in enumerate(zip(sources, models, strict=True)):
            emit(Event(stage="generate", message=model.name, done=number, total=len(models)))
            loaded = load_temporary(model, recipe, device, emit)
            if trial := trials[number]:
                text = trial.answer(loaded[0])
            else:
                text = _answer(model, *loaded, prompt, media, max_new_tokens)
            answers.append(Answer(source=source, text=text))
            del loaded
            gc.collect()
        return answers


def _remarks(models: Sequence[TemporaryModel], trials: Sequence[Trial | None]) -> list[str]:
    remarks = [trial.remark for trial in trials if trial and trial.remark][:1]
    gives = [trial.encoder.task.gives if trial else "text" for trial in trials]
    if len(set(gives)) > 1:
        both = " and ".join(f"{m.name} gives {what}" for m, what in zip(models, gives, strict=True))
        remarks.append(f"These are different kinds of model, so they do not compare: {both}.")
    return remarks


def _one_file(path: Path) -> MediaFile:
    if not path.is_file() or not (found := open_media(path)):
        raise BitkilnError(f"{path.name} is not a picture or a recording. Give one such file.")
    return found[0]


def _trial(model: TemporaryModel, prompt: str, file: MediaFile | None) -> Trial | None:
    """The task's inputs, or None for a text generator. Refuses an unsupported model."""
    source, files = model.source, model.side_files()
    task, module = measured_task(source, files), source.skeleton.module
    takes = "pictures" if task is tasks.VISION_LANGUAGE else task and task.reads
    if task and file and file.kind != takes:
        raise BitkilnError(
            f"{model.name} takes no {file.kind}. Leave ", Option("file"), " out, or give another."
        )
    if task and task.reads != "text":
        return Trial.of(source, prompt, file)
    if not module.can_generate() or module.main_input_name != "input_ids":
        raise BitkilnError(
            f"bitkiln has nothing to try {model.name} ({source.skeleton.architecture}) with. Give "
            "a language model, an embedding model, a reranker, a classifier or a speech model."
        )
    model.tokenizer()
    return None


def _prompt_inputs(source: Model, tokenizer: Any, prompt: str, file: MediaFile | None) -> Inputs:
    if file:
        encoder = SampleEncoder(source)
        question = encoder.picture_question(prompt.strip() or QUESTION)
        return encoder.with_picture(question, decode.picture(file))
    chat = chat_text([{"role": "user", "content": prompt}], tokenizer, add_generation_prompt=True)
    inputs = tokenizer(chat or prompt, return_tensors="pt", add_special_tokens=not chat)
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}


@torch.no_grad()
def _answer(
    temporary: TemporaryModel,
    model: Any,
    tokenizer: Any,
    prompt: str,
    file: MediaFile | None,
    count: int,
) -> str:
    inputs = _prompt_inputs(temporary.source, tokenizer, prompt, file)
    length = inputs["input_ids"].shape[1]
    room = (
        getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", 0) or 1 << 30
    )
    if length >= room:
        raise BitkilnError(
            f"The prompt has {length:,} tokens, and the model takes {room:,}. Shorten it.",
            about="prompt",
        )
    # A config of our own, since the repo's could name a decoding method to fetch from the Hub.
    own = model.generation_config
    model.generation_config = type(own)(
        max_new_tokens=min(count, room - length),
        pad_token_id=tokenizer.pad_token_id,
        **{
            name: getattr(own, name)
            for name in ("bos_token_id", "eos_token_id", "decoder_start_token_id")
        },
    )
    output = model.generate(**for_model(inputs, model))[0]
    start = 0 if getattr(model.config, "is_encoder_decoder", False) else length
    return str(tokenizer.decode(output[start:], skip_special_tokens=True))
