"""Planning: everything that can be refused is refused here, from configs and headers."""

from dataclasses import replace

from bitkiln.planning import resources
from bitkiln.planning.draft import Draft
from bitkiln.planning.libraries import library_of
from bitkiln.planning.weights import EXTRA
from bitkiln.records import types
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Origin, Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import TO_RECIPE
from bitkiln.source.card import read_card
from bitkiln.source.open import Component, Repos, Source
from bitkiln.source.side_files import side_files
from bitkiln.storage.mirror.mirror import bytes_to_fetch
from bitkiln.storage.repo import Repo


def make_plan(
    repos: Repos, source: Source | Component, recipe: Recipe, setting: resources.Setting
) -> Plan:
    checkpoint = source.checkpoint
    _check_source(source, recipe)
    files = tuple(sorted({*side_files(repos, checkpoint.prefix), *checkpoint.side_files()}))
    draft = library_of(source.kind).draft(source, recipe, files)
    plan = Plan(
        source=origin_of(repos.model),
        adapter=origin_of(repos.adapter) if repos.adapter else None,
        recipe=recipe,
        kind=source.kind,
        architecture=source.skeleton.architecture,
        loader=draft.loader,
        source_format=checkpoint.format,
        dtype=TO_RECIPE[source.dtype],
        parameters=sum(w.numel for w in draft.weights if w.action in ("keep", "quantize")),
        source_bytes=sum(info.nbytes for info in checkpoint.stored.infos.values()),
        weights=draft.weights,
        types=draft.types,
        loads_in=_loads_in(recipe),
        can_calibrate=draft.can_calibrate,
        measures_text=draft.measures_text,
        pipeline=draft.pipeline,
        side_files=files,
        parts=draft.parts,
        notes=draft.notes,
    )
    if draft.always_measures and setting.measure is None:
        setting = replace(setting, measure=True)
    plan = resources.fit(plan, draft.size, _to_fetch(repos.model, source), setting)
    return replace(plan, notes=(*_notes(plan, repos, draft), *plan.notes))


def origin_of(repo: Repo) -> Origin:
    return Origin(repo.name, None if repo.folder else repo.commit, repo.focus, repo.restricted)


def _check_source(source: Source | Component, recipe: Recipe) -> None:
    checkpoint = source.checkpoint
    if checkpoint.quantized and recipe.type != "none" and not recipe.requantize:
        raise BitkilnError(
            f"{checkpoint.repo.name} is already quantized ({checkpoint.format}), and rounding it "
            "again compounds the loss. Start from its original, or add --requantize."
        )
    if misfit := source.first_misfit():
        raise BitkilnError(
            f"The weights do not fit config.json ({source.skeleton.architecture}): {misfit}. "
            "Use the config that was saved with these weights, or download both again."
        )


def _loads_in(recipe: Recipe) -> str:
    if recipe.quant_storage != "uint8":
        return "transformers with bitsandbytes, but not vLLM"
    return types.TYPES[recipe.type].loads_in


def _to_fetch(repo: Repo, source: Source | Component) -> dict[str, int]:
    """Bytes by key. A span that several keys share counts once."""
    absent = {}
    seen = set()
    for key in source.tensors.infos:
        spans = [span for span in source.tensors.spans(key) if span not in seen]
        seen.update(spans)
        absent[key] = bytes_to_fetch(repo, spans)
    return absent


def _notes(plan: Plan, repos: Repos, draft: Draft) -> list[str]:
    notes = []
    if plan.adapter:
        notes.append(f"The adapter {plan.adapter.name} is merged into {plan.source.name}.")
    if plan.source_format != types.DENSE:
        notes.append(
            f"The source is quantized ({plan.source_format}). "
            + (
                "Restoring it makes it dense, but does not undo that loss."
                if plan.recipe.type == "none"
                else "Rounding it again compounds the loss; figures are against that source."
            )
        )
    if extras := [weight.key for weight in plan.weights if weight.reason == EXTRA]:
        notes.append(
            f"With this config, {plan.architecture} does not use {len(extras)} of the tensors, "
            f"{extras[0]} among them. They are copied unchanged."
        )
    if plan.recipe.method == "calibrated" or (plan.measure and plan.measures_text):
        notes += draft.walk_notes
    if problem := read_card(repos.model).problem:
        notes.append(problem)
    return notes
