"""Comparing quants of one model, whoever made them."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from bitkiln.commands.inspect.summary import inspect_repo
from bitkiln.commands.temporary_model import TemporaryModel, check_room, open_models
from bitkiln.compat import extras
from bitkiln.evaluation.lm_eval import Tasks
from bitkiln.evaluation.pictures import score_pictures
from bitkiln.evaluation.score import score_text
from bitkiln.evaluation.summary import summarized
from bitkiln.evaluation.task import score_task
from bitkiln.formats.reading.source import Model
from bitkiln.inputs.samples.choose import Samples, for_measuring, takes_samples
from bitkiln.inputs.samples.encode import SampleEncoder
from bitkiln.inputs.text import windows
from bitkiln.inputs.text.corpus import Corpus, default_corpus, open_corpus
from bitkiln.model.skeleton import Skeleton, within
from bitkiln.model.walk import supported
from bitkiln.options import parse
from bitkiln.output.plots import plot_comparison
from bitkiln.parsing.values import token_count
from bitkiln.planning.cost.devices import choose_device
from bitkiln.planning.task import measured_task, obstacle
from bitkiln.records import tasks, types
from bitkiln.records.access import Access
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError, SeveralModels, concerning
from bitkiln.records.events import Emit, Event, ignore, relay
from bitkiln.records.results.comparison import Compared, Comparison
from bitkiln.records.results.quality import Quality
from bitkiln.records.tasks import Task
from bitkiln.source.baseline import baseline_of
from bitkiln.storage.hub.waits import shows_waits
from bitkiln.storage.text_files import has_tokenizer

_MOST_TOKENS = 16_384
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
    context: object = None,
    task_names: object = None,
    device: str = "auto",
    emit: Emit = ignore,
) -> Comparison:
    if not others:
        raise BitkilnError(
            "There is nothing to compare. Give at least one quant as ", Option("others"), "."
        )
    if plot and (plot.suffix.lower() not in _PLOT_SUFFIXES or not plot.parent.is_dir()):
        raise BitkilnError(
            f"The plot cannot be {plot}. Name a .png, .svg or .pdf file in an existing folder."
        )
    if plot:
        extras.require("plots", "Saving a plot")
    length = None if context is None else token_count("context", context)
    names = parse("tasks", task_names)
    if length and length < windows.FEWEST_TOKENS:
        raise BitkilnError(Option("context"), f" must be at least {windows.FEWEST_TOKENS} tokens.")
    target = torch.device(choose_device(device))
    corpus = (
        open_corpus(text, access, uploaded=text_uploaded) if text else default_corpus("measure")
    )
    with ExitStack() as stack:
        emit(Event(stage="plan", message="reading the configs and the headers"))
        (first,) = open_models(stack, [(original, "original")], access)
        quants = [pair for name in others for pair in _each_file(stack, name, access)]
        others, rest = [name for name, _ in quants], [model for _, model in quants]
        models = [first, *rest]
        with concerning("original"):
            task = _task_of(first)
        with concerning("others"):
            for other in rest:
                _check_alike(first, other)
        check_room(models, whole=False)
        if task.reads != "pictures" and has_tokenizer(first.side_files()):
            with concerning("others"):
                for other in rest:
                    _check_vocabulary(first, first.source.beside.tokenizer.get_vocab(), other)
        with concerning("text"):
            tokens, subjects, samples = _inputs(first, task, corpus, length)
        tests = _ranking_tasks(names, first) if names else None
        for model in models:
            model.fetch(emit)
        sources = [model.source for model in rest]
        qualities = relay(_score(first.source, sources, tokens, subjects, samples, target), emit)
        qualities = [summarized(own, baseline_of(first.source.checkpoint)) for own in qualities]
        rows = tuple(_row(*row, access) for row in zip(others, rest, qualities, strict=True))
        if tests:
            found = zip(rows, tests.compared(first.source, sources, target, emit), strict=True)
            rows = tuple(replace(row, accuracies=accuracies) for row, accuracies in found)
    if plot:
        plot_comparison(rows, plot)
    stored = sum(info.nbytes for info in first.source.checkpoint.stored.infos.values())
    perplexity, count = qualities[0].original_perplexity, qualities[0].tokens or 0
    read = default_corpus("measure") if corpus.media and tokens is not None else corpus
    name = samples.description if samples and tokens is None else read.name
    return Comparison(
        original=original,
        original_perplexity=perplexity,
        original_weight_bytes=stored,
        text=name,
        tokens=count,
        results=rows,
    )


def _each_file(stack: ExitStack, name: str, access: Access) -> list[tuple[str, TemporaryModel]]:
    """A repo or folder with several GGUF models stands for them all."""
    try:
        return [(name, open_models(stack, [(name, "others")], access)[0])]
    except SeveralModels as several:
        names = several.choices
    models = open_models(stack, ((own, "others") for own in names), access)
    return list(zip(names, models, strict=True))


def _ranking_tasks(names: Sequence[str], model: TemporaryModel) -> Tasks:
    if unranked := (tests := Tasks(names, model.source, hosted=model.hosted)).unranked:
        raise BitkilnError(
            f"{unranked[0]} has no choices to rank, and bitkiln does not generate for a task. Run "
            "it with lm_eval in the model's runtime.",
            about="tasks",
        )
    return tests


def _task_of(model: TemporaryModel) -> Task:
    files = model.side_files()
    reason = obstacle(model.source, files)
    if reason or not (task := measured_task(model.source, files)):
        reason = reason or f"bitkiln has no measure for this {model.source.skeleton.architecture}"
        raise BitkilnError(
            f"{model.name} cannot be compared, because {reason}. Compare takes language models, "
            "embedding models, rerankers, classifiers, and vision and speech models."
        )
    return task


def _inputs(
    model: TemporaryModel, task: Task, corpus: Corpus, length: int | None
) -> tuple[Tensor | None, Tensor | None, Samples | None]:
    """Text windows with their subjects, task inputs, or both. Defaults fill in the rest."""
    source, default = model.source, default_corpus("measure")
    if task.reads == "audio" and corpus.part:
        raise BitkilnError(
            f"{model.name} is compared on recordings, and bitkiln has none of its own. Give a "
            "folder or a zip of yours as ",
            Option("text"),
            ".",
        )
    given, samples = takes_samples(task, corpus), None
    if given or task is tasks.VISION_LANGUAGE:
        samples = for_measuring(SampleEncoder(source), corpus if given else default)
    if task.reads != "text":
        if length:
            raise BitkilnError(Option("context"), " is for language models. Leave it out.")
        return None, None, samples
    text, tokenizer = default if given else corpus, source.beside.tokenizer
    count = min(windows.MEASURE_WINDOWS, max(_MOST_TOKENS // (length or 1), 1))
    cut = text, tokenizer, source.skeleton, count
    return windows.cut_windows(*cut, length=length), windows.subject_windows(*cut, length), samples


def _score(
    original: Model,
    others: Sequence[Model],
    tokens: Tensor | None,
    subjects: Tensor | None,
    samples: Samples | None,
    device: torch.device,
) -> Generator[Event, None, list[Quality]]:
    if tokens is None:
        assert samples
        return (yield from score_task(original, others, samples, device))
    qualities = yield from score_text(original, others, tokens, device, subjects=subjects)
    if samples:
        qualities = yield from score_pictures(original, others, qualities, samples, device)
    return qualities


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
    # A GGUF file names only the family: it calls a Mistral model a Llama, and a RoBERTa a BERT.
    renamed = types.GGUF in (first.source.checkpoint.format, other.source.checkpoint.format)
    labels = [s.config.num_labels for s in (mine, theirs)]
    other_head = mine.kind != theirs.kind if renamed else mine.architecture != theirs.architecture
    heads = first.source.task is not tasks.EMBEDDING and mine.kind not in supported.PREDICT_TEXT
    if heads and (other_head or labels[0] != labels[1]):
        raise BitkilnError(
            f"{other.name} ({theirs.architecture}) has another head than {first.name} "
            f"({mine.architecture}). {advice}"
        )
    # Some formats keep only a multimodal model's text side.
    sides = [
        s.module.get_submodule(s.language_model) if s.language_model else s.module.base_model
        for s in (mine, theirs)
    ]
    shapes: list[object] = [
        {path: p.shape for path, p in side.named_parameters(remove_duplicate=False)}
        for side in sides
    ]
    kinds = {s.config.get_text_config(decoder=True).model_type for s in (mine, theirs)}
    if renamed and mine.kind not in supported.PREDICT_TEXT:
        shapes = [_block_shapes(s) for s in (mine, theirs)]
    if shapes[0] != shapes[1] or (len(kinds) > 1 and not renamed):
        raise BitkilnError(
            f"{other.name} ({theirs.architecture}) has another architecture or size than "
            f"{first.name} ({mine.architecture}). {advice}"
        )


def _block_shapes(skeleton: Skeleton) -> list[tuple[int, ...]]:
    tensors = skeleton.tensors.items()
    return sorted(tuple(t.shape) for path, t in tensors if within(path, skeleton.stacks[0]))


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
        kl=quality.kl,
        kl_error=quality.kl_error,
        kl_p99=quality.kl_p99,
        top1=quality.top1,
        perplexity=quality.perplexity,
        layers=quality.layers,
        notes=quality.notes,
        quality=quality,
    )
