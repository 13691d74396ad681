"""Answering one prompt with one model after another."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from bitkiln.commands.load import load_temporary, working_dtype
from bitkiln.commands.temporary_model import TemporaryModel, check_room, temporary_model
from bitkiln.planning.resources import choose_device
from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Emit, Event, ignore
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.comparison import Answer
from bitkiln.storage.hub.waits import shows_waits
from bitkiln.text.render import chat_text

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
) -> list[Answer]:
    """Greedy, so that differences come from the weights. `recipe` holds `load`'s options."""
    recipe = recipe or Recipe(type="none")
    if not isinstance(prompt, str) or not prompt.strip() or len(prompt) > _LONGEST_PROMPT:
        raise BitkilnError(f"prompt must be text of 1 to {_LONGEST_PROMPT:,} characters.")
    if type(max_new_tokens) is not int or not 0 < max_new_tokens <= MOST_NEW_TOKENS:
        raise BitkilnError(f"max_new_tokens must be a whole number from 1 to {MOST_NEW_TOKENS}.")
    with ExitStack() as stack:
        models = [
            stack.enter_context(temporary_model(source, access, recipe)) for source in sources
        ]
        for model in models:
            module = model.source.skeleton.module
            if not module.can_generate() or module.main_input_name != "input_ids":
                raise BitkilnError(
                    f"{model.name} does not answer text prompts. Give a language model."
                )
            model.tokenizer()
        if choose_device(device) == "cpu":
            widest = max(
                working_dtype(m.source.skeleton.dtype, recipe, True).itemsize for m in models
            )
            check_room(models, whole=True, item_bytes=widest)
        answers = []
        for number, (source, model) in enumerate(zip(sources, models, strict=True)):
            emit(Event("generate", model.name, number, len(models)))
            answers.append(
                Answer(source, _answer(model, recipe, prompt, max_new_tokens, device, emit))
            )
            gc.collect()
        return answers


@torch.no_grad()
def _answer(
    temporary: TemporaryModel, recipe: Recipe, prompt: str, count: int, device: str, emit: Emit
) -> str:
    model, tokenizer = load_temporary(temporary, recipe, device, emit)
    chat = chat_text([{"role": "user", "content": prompt}], tokenizer, add_generation_prompt=True)
    inputs: Any = tokenizer(chat or prompt, return_tensors="pt", add_special_tokens=not chat)
    length = inputs.input_ids.shape[1]
    room = (
        getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", 0) or 1 << 30
    )
    if length >= room:
        raise BitkilnError(
            f"The prompt has {length:,} tokens, and the model takes {room:,}. Shorten it."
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
    ids, mask = (inputs[name].to(model.device) for name in ("input_ids", "attention_mask"))
    output = model.generate(input_ids=ids, attention_mask=mask)[0]
    start = 0 if getattr(model.config, "is_encoder_decoder", False) else length
    return str(tokenizer.decode(output[start:], skip_special_tokens=True))
