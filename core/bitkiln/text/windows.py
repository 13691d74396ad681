"""From documents to windows of tokens, and from windows to a model's arguments."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitkiln.model.skeleton import Skeleton
from bitkiln.records.errors import BitkilnError
from bitkiln.text.corpus import Corpus, Document, Messages

WINDOW = 512
CALIBRATION_WINDOWS = 32
MEASURE_WINDOWS = 8
_SMALL_MODEL = 500_000_000
_PASSAGES = 4
_FEWEST_TOKENS = 32
_MOST_CHARACTERS = 2_000_000
_PIECE = 20_000


def calibration_count(parameters: int) -> int:
    """More text lowers KL. Small models lose the most, and can afford the time."""
    return CALIBRATION_WINDOWS * (2 if parameters < _SMALL_MODEL else 1)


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
    corpus: Corpus, tokenizer: Any, skeleton: Skeleton, count: int, passages: int = 1
) -> Tensor:
    """At most `count` windows [windows, tokens] of evenly spaced passages that do not overlap."""
    documents = _thinned(corpus.documents)
    text = "\n\n".join(_render(document, tokenizer) for document in documents)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if len(ids) < _FEWEST_TOKENS:
        raise BitkilnError(
            f"{corpus.name} has only {len(ids)} tokens. Give at least {_FEWEST_TOKENS}, and "
            f"for a good result {count * WINDOW:,}."
        )
    # Models that were trained with a first token behave badly without it.
    first = tokenizer("a").input_ids[:1]
    first = first if first[0] in (tokenizer.bos_token_id, tokenizer.cls_token_id) else []
    config = skeleton.config.get_text_config(decoder=True)
    longest = getattr(config, "max_position_embeddings", None) or WINDOW
    # RoBERTa's positions start at two.
    length = min(WINDOW if longest > WINDOW + 2 else longest - 2, len(ids)) - len(first)
    count = min(count, len(ids) // length)
    step = max((len(ids) - length) // count, length)
    gap = (step - length) // passages
    places = [at + at * passages // length * gap for at in range(length)]
    rows = [first + [ids[n * step + at] for at in places] for n in range(count)]
    windows = torch.tensor(rows, device="cpu")
    if (top := int(windows.max())) >= getattr(config, "vocab_size", top + 1):
        raise BitkilnError(
            f"The tokenizer gives token {top:,}, and the model has only {config.vocab_size:,}. "
            "Use the tokenizer that belongs to this model."
        )
    return windows


def model_inputs(windows: Tensor, skeleton: Skeleton) -> dict[str, Tensor]:
    """An encoder-decoder reads the first half of a window and continues with the second."""
    if not getattr(skeleton.config, "is_encoder_decoder", False):
        return {"input_ids": windows}
    prompt, answer = windows.tensor_split(2, dim=1)
    start = getattr(skeleton.config, "decoder_start_token_id", None) or 0
    started = torch.cat([torch.full_like(answer[:, :1], start), answer[:, :-1]], dim=1)
    return {"input_ids": prompt.contiguous(), "decoder_input_ids": started}


def _thinned(documents: Sequence[Document]) -> Sequence[Document]:
    """An even sample of a text that is far longer than needed, and slow to tokenize."""
    if (size := sum(len(str(document)) for document in documents)) <= _MOST_CHARACTERS:
        return documents
    pieces: list[Document] = []
    for document in documents:
        if isinstance(document, str):
            pieces += [document[at : at + _PIECE] for at in range(0, len(document), _PIECE)]
        else:
            pieces.append(document)
    return pieces[:: size // _MOST_CHARACTERS + 1]


def chat_text(turns: Messages, tokenizer: Any, **options: bool) -> str | None:
    """None where the model has no chat template that takes these turns."""
    # A template may reject a system turn, or want its content as a list of parts.
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    plain = [turn for turn in turns if turn["role"] != "system"]
    for form in (turns, parts, plain) if tokenizer.chat_template else ():
        with suppress(Exception):
            text: str = tokenizer.apply_chat_template(form, tokenize=False, **options)
            if turns[-1]["content"].strip()[:20] in text:
                return text
    return None


def _render(document: Document, tokenizer: Any) -> str:
    if isinstance(document, str):
        return document
    lines = (f"{turn['role'].capitalize()}: {turn['content']}" for turn in document)
    return chat_text(document, tokenizer) or "\n".join(lines)
