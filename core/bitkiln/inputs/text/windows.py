"""Cutting documents into windows of tokens, and making a model's inputs of those."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitkiln.inputs.text.corpus import Corpus
from bitkiln.inputs.text.render import chat_text, render
from bitkiln.inputs.text.rows import listed
from bitkiln.inputs.text.subjects import subject_numbers
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError

WINDOW = 512
CALIBRATION_WINDOWS = 32
QUICK_WINDOWS = 8
FIRST_TOKENS = 128
MEASURE_WINDOWS = 8
SENSITIVITY_TOKENS = 8192
_SMALL_MODEL = 500_000_000
_PASSAGES = 4
FEWEST_TOKENS = 32


def calibration_count(parameters: int, more_text: bool = False, quick: bool = False) -> int:
    """The number of windows. Small models get more: they lose the most, and run quickly."""
    if quick:
        return min(QUICK_WINDOWS, CALIBRATION_WINDOWS)
    return CALIBRATION_WINDOWS * (2 if more_text or parameters < _SMALL_MODEL else 1)


def load_tokenizer(folder: Path, skeleton: Skeleton) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            folder, config=skeleton.config, trust_remote_code=skeleton.remote, local_files_only=True
        )
    except Exception as error:
        cause = " ".join(str(error).replace(str(folder), "the model").split())[:200]
        raise BitkilnError(
            f"The model's tokenizer cannot be loaded ({cause}). Restore its files."
        ) from None


def cut_for_calibration(corpus: Corpus, tokenizer: Any, skeleton: Skeleton, count: int) -> Tensor:
    """Several short passages cover more subjects than one long one of as many tokens."""
    # An encoder-decoder's second half has to follow from its first.
    passages = 1 if getattr(skeleton.config, "is_encoder_decoder", False) else _PASSAGES
    return cut_windows(corpus, tokenizer, skeleton, count, passages)


def cut_windows(
    corpus: Corpus,
    tokenizer: Any,
    skeleton: Skeleton,
    count: int,
    passages: int = 1,
    length: int | None = None,
) -> Tensor:
    """At most `count` windows [windows, tokens] of evenly spaced passages that do not overlap."""
    ids = _tokens(corpus, tokenizer)[0]
    if length and length > (most := min(len(ids), _positions(skeleton) or length)):
        whose = f"{corpus.name} has" if most == len(ids) else "the model takes"
        raise BitkilnError(
            Option("context"),
            f" is {length:,} tokens, and {whose} only {most:,}. Give a shorter one",
            *(", or a longer ", Option("text")) * (most == len(ids)),
            ".",
        )
    return _windows(corpus, ids, tokenizer, skeleton, count, passages, length)


def subject_windows(
    corpus: Corpus, tokenizer: Any, skeleton: Skeleton, count: int, length: int | None = None
) -> Tensor | None:
    """Like `cut_windows`, with each token's place in `SUBJECTS`, or -1."""
    if not (numbers := subject_numbers(corpus, tokenizer)):
        return None
    first = [-1] * len(_first_token(tokenizer))
    return _cut(numbers, first, length or _usual_length(skeleton), count, 1)


def first_tokens(windows: Tensor, tokenizer: Any) -> Tensor:
    """Tokens that a text may start with, each alone: [tokens, 1].

    Every later token attends to the first, whose states are unlike any other's. At two bits, a
    model that was rounded without regard to them can lose them, and with them all sense.
    """
    if first := _first_token(tokenizer):
        return windows.new_full((FIRST_TOKENS // 4, 1), first[0])
    spread = windows.flatten()[:: max(windows.numel() // FIRST_TOKENS, 1)][:FIRST_TOKENS].clone()
    if chat := chat_text([{"role": "user", "content": "Hello"}], tokenizer):
        spread[: len(spread) // 8] = tokenizer(chat, add_special_tokens=False).input_ids[0]
    return spread[:, None]


def calibration_note(corpus: Corpus, tokenizer: Any, skeleton: Skeleton, count: int) -> str:
    """Which fields were read, and how many tokens they gave. Refuses too few."""
    ids, share = _tokens(corpus, tokenizer)
    used = _windows(corpus, ids, tokenizer, skeleton, count, 1).numel()
    given = f"{len(ids):,}" if share == 1 else f"about {round(len(ids) / share, -3):,.0f}"
    rows = len(corpus.documents)
    what = (
        f"{listed(corpus.fields)} from {rows:,} row{'s' * (rows > 1)}"
        if corpus.fields
        else "the text"
    )
    left = f" It leaves out {listed(corpus.unread)}." if corpus.unread else ""
    return (
        f"Calibration reads {what} of {corpus.label}: {given} tokens, and runs on {used:,}.{left}"
    )


def _tokens(corpus: Corpus, tokenizer: Any) -> tuple[list[int], float]:
    text, share = render(corpus.documents, tokenizer)
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids, share


def _windows(
    corpus: Corpus,
    ids: list[int],
    tokenizer: Any,
    skeleton: Skeleton,
    count: int,
    passages: int,
    length: int | None = None,
) -> Tensor:
    if len(ids) < FEWEST_TOKENS:
        raise BitkilnError(
            f"{corpus.name} has only {len(ids)} tokens. Give at least {FEWEST_TOKENS}, and "
            f"for a good result {count * WINDOW:,}."
        )
    windows = _cut(ids, _first_token(tokenizer), length or _usual_length(skeleton), count, passages)
    check_tokens(windows, skeleton)
    return windows


def _first_token(tokenizer: Any) -> list[int]:
    """Models that were trained with one behave badly without it."""
    first: list[int] = tokenizer("a").input_ids[:1]
    return first if first[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id) else []


def _positions(skeleton: Skeleton) -> int | None:
    return getattr(skeleton.config.get_text_config(decoder=True), "max_position_embeddings", None)


def _usual_length(skeleton: Skeleton) -> int:
    longest = _positions(skeleton) or WINDOW
    # RoBERTa's positions start at two.
    return WINDOW if longest > WINDOW + 2 else longest - 2


def _cut(ids: list[int], first: list[int], length: int, count: int, passages: int) -> Tensor:
    length = min(length, len(ids)) - len(first)
    count = min(count, len(ids) // length)
    step = max((len(ids) - length) // count, length)
    gap = (step - length) // passages
    places = [at + at * passages // length * gap for at in range(length)]
    rows = [first + [ids[n * step + at] for at in places] for n in range(count)]
    return torch.tensor(rows, device="cpu")


def check_tokens(ids: Tensor, skeleton: Skeleton) -> None:
    config = skeleton.config.get_text_config(decoder=True)
    if (top := int(ids.max())) >= getattr(config, "vocab_size", top + 1):
        raise BitkilnError(
            f"The tokenizer gives token {top:,}, and the model has only {config.vocab_size:,}. "
            "Use the tokenizer that belongs to this model."
        )


def model_inputs(windows: Tensor, skeleton: Skeleton) -> dict[str, Tensor]:
    """An encoder-decoder reads the first half of a window and continues with the second."""
    if not getattr(skeleton.config, "is_encoder_decoder", False):
        return {"input_ids": windows}
    prompt, answer = windows.tensor_split(2, dim=1)
    start = getattr(skeleton.config, "decoder_start_token_id", None) or 0
    started = torch.cat([torch.full_like(answer[:, :1], start), answer[:, :-1]], dim=1)
    return {"input_ids": prompt.contiguous(), "decoder_input_ids": started}
