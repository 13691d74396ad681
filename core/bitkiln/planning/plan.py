"""Planning: everything that can be refused is refused here, from configs and headers."""

import os
from dataclasses import replace
from functools import partial

from bitkiln.formats.diffusion.base import pipeline_of
from bitkiln.formats.gguf.llama_cpp.tokenizers.read import check_restorable
from bitkiln.formats.reading.source import Component, Model, Source, Whole
from bitkiln.formats.registry import format_for, types_for
from bitkiln.inputs.imatrix import Imatrix
from bitkiln.inputs.text.corpus import Corpus
from bitkiln.inputs.text.windows import calibration_count
from bitkiln.planning.assign.dense_share import dense_note
from bitkiln.planning.assign.mix import Mixer
from bitkiln.planning.assign.weights import decide
from bitkiln.planning.cost import resources
from bitkiln.planning.cost.denoising import with_denoising
from bitkiln.planning.cost.devices import Gpu, with_device
from bitkiln.planning.cost.estimate import Estimator, Size
from bitkiln.planning.cost.hf_jobs import jobs_command
from bitkiln.planning.rehearsal.apply import rehearsed
from bitkiln.planning.task import NO_RECORDINGS, calibration_note, running
from bitkiln.records import types
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.recipe import SOLVING, Recipe
from bitkiln.records.request import Request
from bitkiln.records.results.quality import ORIGINAL
from bitkiln.records.tensors import TO_RECIPE
from bitkiln.source.baseline import RESTORED_NOTE, baseline_of
from bitkiln.source.licence import merged_card
from bitkiln.source.open import open_source
from bitkiln.source.release import is_first_release
from bitkiln.source.repos import Repos
from bitkiln.source.side_files import side_files
from bitkiln.storage.mirror.mirror import bytes_to_fetch
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.safetensors import FIRST_READ
from bitkiln.wording.units import human_bytes


def make_plan(
    request: Request,
    repos: Repos,
    gpu: Gpu | None,
    disk: int,
    estimate: Estimator,
    corpus: Corpus | None = None,
    imatrix: Imatrix | None = None,
    compared: bool = False,
) -> Plan:
    """A plan that is `compared` with others on one card is measured, however long that takes."""
    recipe, hosted = request.recipe, request.access.hosted
    source = open_source(repos, recipe, pickles=not hosted)
    checkpoint = source.checkpoint
    sides, format = side_files(repos, source), format_for(recipe, source)
    files = tuple(sorted(filter(format.wants, sides.names)))
    _check_source(source, recipe, format.rounds_again)
    if checkpoint.metadata and not format.standalone:
        check_restorable(checkpoint.metadata)
    stray, added = format.side_files(files)
    files = tuple(sorted({*files, *added} - stray))
    weights, runs = decide(format), running(source, files, recipe, corpus)
    if recipe.size:
        weights = Mixer(format, weights).guess()
    plan = Plan(
        source=repos.model.origin,
        adapter=repos.adapter.origin if repos.adapter else None,
        recipe=recipe,
        kind=source.kind,
        architecture=source.skeleton.architecture,
        loader=source.skeleton.loader,
        source_format=checkpoint.format,
        dtype=TO_RECIPE[source.dtype],
        parameters=sum(w.numel for w in weights if w.action in ("keep", "quantize")),
        source_bytes=sum(info.nbytes for info in checkpoint.stored.infos.values()),
        weights=weights,
        types=types_for(source),
        loads_in=format.loads_in,
        methods=SOLVING * (runs.calibrates and types.TYPES[recipe.type].calibrates),
        measures_text=runs.on_text,
        task=runs.task.name if runs.task else "",
        needs_recordings=runs.needs_recordings,
        pipeline=pipeline_of(source) if isinstance(source, Component | Whole) else None,
        side_files=sides.standalone_names if format.standalone else files,
        standalone=format.standalone,
        baseline=baseline_of(checkpoint),
        notes=tuple(format.notes(weights)),
        files=sides.account(standalone=format.standalone, stray=stray),
        serving=request.goal.serving,
    )
    setting = resources.Setting(
        gpu=gpu,
        disk=disk,
        estimate=estimate,
        hosted=hosted,
        measure=True if format.always_measures and request.measure is None else request.measure,
        needs_figure=compared or recipe.solves or (request.goal.open_method and format.rounds),
        pushes=hosted or request.push is not None,
        may_stream=request.out is None,
        beside=_bytes_beside(repos, source, sides.size),
    )
    try:
        size = Size.of(weights, format)
        plan = resources.fit(plan, format, size, _to_fetch(repos.model, source), setting)
    except resources.TooLarge as error:
        on_a_space = hosted or "SPACE_ID" in os.environ
        advice = f" {jobs_command(error, request)}" if on_a_space else ""
        raise BitkilnError(error.message, advice) from None
    plan = with_denoising(plan, source, asked=bool(request.measure))
    plan = with_device(rehearsed(plan, format), size)
    notes = (*_notes(plan, repos, source, format.rounds_again), *plan.notes)
    notes += (NO_RECORDINGS,) * (runs.needs_recordings and plan.measure)
    if recipe.size:
        notes += (
            f"The weight files take at most {human_bytes(recipe.size)}. Within that, each tensor's "
            "type is chosen by its measured effect on the output.",
        )
    else:
        notes += (*dense_note(plan, partial(_decide_again, repos, not hosted)),)
    if corpus and recipe.calibration and isinstance(source, Model):
        count = calibration_count(plan.parameters, format.more_text, size.quick)
        notes += (calibration_note(source, runs.task, corpus, count),)
    if imatrix and recipe.imatrix:
        notes += (*imatrix.check(format, weights),)
    run_files = tuple(format.run_files([format.runnable(plan, ".")]))
    index, configs = format.index_file(plan.shards), format.config_names(plan)
    return replace(plan, notes=notes, run_files=run_files, index_file=index, configs=configs)


def _decide_again(repos: Repos, pickles: bool, recipe: Recipe) -> tuple[Weight, ...]:
    return decide(format_for(recipe, open_source(repos, recipe, pickles=pickles)))


def _check_source(source: Source, recipe: Recipe, rounds_again: bool) -> None:
    checkpoint = source.checkpoint
    if recipe.imatrix and not isinstance(source, Model):
        raise BitkilnError(Option("imatrix"), " is for llama.cpp's models only. Leave it out.")
    if rounds_again and not recipe.requantize:
        instead = "Start from its original"
        if is_first_release(checkpoint):
            instead = "Its maker lists no dense original. Serve it as it is"
        raise BitkilnError(
            f"{checkpoint.repo.name} is already quantized ({checkpoint.format}), and rounding it "
            f"again compounds the loss. {instead}, or ",
            Use("requantize", True),
            ".",
        )
    if misfit := source.first_misfit():
        raise BitkilnError(
            f"The weights do not fit config.json ({source.skeleton.architecture}): {misfit}. "
            "Use the config that was saved with these weights, or download both again."
        )


def _bytes_beside(repos: Repos, source: Source, side_bytes: int) -> int:
    """Disk for all but the weights. Side files count twice: fetched, and in the output."""
    shards = {span.file for key in source.tensors.infos for span in source.tensors.spans(key)}
    headers = 0 if repos.model.folder else FIRST_READ * len(shards)
    adapter = bytes_to_fetch(repos.adapter, source.adapter_spans) if repos.adapter else 0
    return 2 * side_bytes + headers + adapter


def _to_fetch(repo: Repo, source: Source) -> dict[str, int]:
    """Bytes by key. A span that several keys share counts once."""
    absent = {}
    seen = set()
    for key in source.tensors.infos:
        spans = [span for span in source.tensors.spans(key) if span not in seen]
        seen.update(spans)
        absent[key] = bytes_to_fetch(repo, spans)
    return absent


def _notes(plan: Plan, repos: Repos, source: Source, rounds_again: bool) -> list[str]:
    notes = []
    if plan.adapter:
        notes.append(f"The adapter {plan.adapter.name} is merged into {plan.source.name}.")
    notes += source.notes
    if plan.baseline != ORIGINAL and not source.checkpoint.quantized:
        notes.append(f"The source was restored from a quant. {RESTORED_NOTE}")
    elif plan.baseline != ORIGINAL or is_first_release(source.checkpoint):
        notes.append(
            f"The source is quantized ({plan.source_format}). "
            + (
                "Rounding it again compounds the loss; figures are against that source."
                if rounds_again
                else RESTORED_NOTE
                if plan.recipe.type == "none"
                else "Its quantized weights are not rounded again."
            )
        )
        if plan.adapter and plan.quantized:
            notes.append(
                "A light adapter is lost when a quantized base is rounded again. Its dense "
                "original is the better source. The job measures how much survives."
            )
    if extras := [w.key for w in plan.weights if (w.role, w.action) == ("unused", "keep")]:
        notes.append(
            f"With this config, {plan.architecture} does not use {len(extras)} of the tensors, "
            f"{extras[0]} among them. They are copied unchanged."
        )
    card, licences = merged_card(repos)
    return notes + [note for note in (card.problem, licences) if note]
