"""Comparing quants of one model, whoever made them."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from bitkiln.commands.inspect.summary import inspect_repo
from bitkiln.commands.temporary_model import TemporaryModel, check_room, temporary_model
from bitkiln.evaluation.score import score_text
from bitkiln.model.walk import supported
from bitkiln.output.plots import plot_comparison
from bitkiln.planning.resources import choose_device
from bitkiln.records import types
from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Emit, Event, ignore, relay
from bitkiln.records.results.comparison import Compared, Comparison
from bitkiln.records.results.quality import Quality
from bitkiln.storage.hub.waits import shows_waits
from bitkiln.text import windows
from bitkiln.text.corpus import default_corpus, open_corpus

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@shows_waits
def compare_models(
    original: str,
    others: Sequence[str],
    access: Access,
    *,
    text: str | None = None,
    text_uploaded: bool = False,
    plot: Path | None = None,
    device: str = "auto",
    emit: Emit = ignore,
) -> Comparison:
    if not others:
        raise BitkilnError(
            "There is nothing to compare. Give at least one quant after the original."
        )
    if plot and (plot.suffix.lower() not in _PLOT_SUFFIXES or not plot.parent.is_dir()):
        raise BitkilnError(
            f"The plot cannot be {plot}. Name a .png, .svg or .pdf file in an existing folder."
        )
    target = torch.device(choose_device(device))
    corpus = (
        open_corpus(text, access, uploaded=text_uploaded) if text else default_corpus("measure")
    )
    with ExitStack() as stack:
        emit(Event("plan", "reading the configs and the headers"))
        first, *rest = models = [
            stack.enter_context(temporary_model(name, access)) for name in (original, *others)
        ]
        _check_runnable(first)
        for other in rest:
            _check_alike(first, other)
        check_room(models, whole=False)
        tokenizer = first.tokenizer()
        for other in rest:
            _check_vocabulary(first, tokenizer.get_vocab(), other)
        tokens = windows.cut_windows(
            corpus, tokenizer, first.source.skeleton, windows.MEASURE_WINDOWS
        )
        for model in models:
            model.fetch(emit)
        qualities: list[Quality] = relay(
            score_text(first.source, [m.source for m in rest], tokens, target), emit
        )
        rows = tuple(_row(*row, access) for row in zip(others, rest, qualities, strict=True))
    if plot:
        plot_comparison(rows, plot)
    stored = sum(info.nbytes for info in first.source.checkpoint.stored.infos.values())
    perplexity, count = qualities[0].original_perplexity or 0, qualities[0].tokens or 0
    return Comparison(original, perplexity, stored, corpus.name, count, rows)


def _check_runnable(model: TemporaryModel) -> None:
    skeleton = model.source.skeleton
    predicts = None if supported.predicts_text(skeleton) else "it does not predict text"
    if reason := supported.obstacle(skeleton) or predicts:
        raise BitkilnError(
            f"{model.name} cannot be compared, because {reason}. Compare takes language models."
        )


def _check_alike(first: TemporaryModel, other: TemporaryModel) -> None:
    mine, theirs = first.source.skeleton, other.source.skeleton
    advice = "Compare takes quants of one and the same model."
    sizes = [
        getattr(s.config.get_text_config(decoder=True), "vocab_size", 0) for s in (mine, theirs)
    ]
    if sizes[0] != sizes[1]:
        raise BitkilnError(
            f"{other.name} has a vocabulary of {sizes[1]:,} and {first.name} of {sizes[0]:,}. "
            + advice
        )
    # Text alone is compared, and some formats keep only a multimodal model's text side.
    sides = [
        s.module.get_submodule(s.language_model) if s.language_model else s.module.base_model
        for s in (mine, theirs)
    ]
    shapes = [
        {path: p.shape for path, p in side.named_parameters(remove_duplicate=False)}
        for side in sides
    ]
    kinds = {s.config.get_text_config(decoder=True).model_type for s in (mine, theirs)}
    # A GGUF file names only the family: it calls a Mistral model a Llama.
    renamed = types.GGUF in (first.source.checkpoint.format, other.source.checkpoint.format)
    if shapes[0] != shapes[1] or (len(kinds) > 1 and not renamed):
        raise BitkilnError(
            f"{other.name} ({theirs.architecture}) has another architecture or size than "
            f"{first.name} ({mine.architecture}). {advice}"
        )


def _check_vocabulary(
    first: TemporaryModel, vocabulary: dict[str, int], other: TemporaryModel
) -> None:
    try:
        theirs = other.tokenizer().get_vocab()
    except BitkilnError:
        # Only the original's tokenizer is used; a quant may come without one.
        return
    if (
        sum(theirs.get(token) != number for token, number in vocabulary.items())
        > len(vocabulary) / 100
    ):
        raise BitkilnError(
            f"{other.name} has another vocabulary than {first.name}: their tokens are numbered "
            "differently. Compare takes quants of one and the same model."
        )


def _row(name: str, model: TemporaryModel, quality: Quality, access: Access) -> Compared:
    seen = inspect_repo(model.repos.model, pickles=not access.hosted)
    return Compared(
        name=name,
        format=seen.format,
        bits_per_weight=seen.bits_per_weight,
        weight_bytes=seen.weight_bytes,
        kl=quality.kl or 0,
        kl_error=quality.kl_error,
        kl_p99=quality.kl_p99 or 0,
        top1=quality.top1 or 0,
        perplexity=quality.perplexity or 0,
        layers=quality.layers,
        notes=quality.notes,
    )
