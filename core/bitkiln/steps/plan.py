"""Planning: everything that can be refused is refused here, from configs and headers."""

from dataclasses import replace

from bitkiln.formats.registry import format_for
from bitkiln.model import walkable
from bitkiln.model.fit import first_misfit
from bitkiln.model.replay import text_blocks
from bitkiln.model.skeleton import Skeleton
from bitkiln.records import types
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Origin, Plan
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import TO_RECIPE
from bitkiln.steps import budget
from bitkiln.steps.estimate import Size
from bitkiln.steps.fates import EXTRA, decide
from bitkiln.steps.side_files import has_tokenizer, side_files
from bitkiln.steps.source import Repos, Source
from bitkiln.steps.source_card import read_card
from bitkiln.storage.mirror import bytes_to_fetch
from bitkiln.storage.repo import Repo


def make_plan(repos: Repos, source: Source, recipe: Recipe, setting: budget.Setting) -> Plan:
    skeleton, checkpoint = source.skeleton, source.checkpoint
    _check_source(source, recipe)
    format = format_for(recipe, skeleton.dtype)
    weights = decide(source, recipe, format)
    files = tuple(sorted({*side_files(repos, checkpoint.prefix), *checkpoint.side_files()}))
    obstacle = walkable.obstacle(skeleton) or (
        None if has_tokenizer(files) else "it has no tokenizer"
    )
    if obstacle and recipe.method == "calibrated":
        raise BitkilnError(
            f"This {skeleton.model_type} model cannot be calibrated, because {obstacle}. "
            "Use --method nearest."
        )
    plan = Plan(
        source=origin_of(repos.model),
        adapter=origin_of(repos.adapter) if repos.adapter else None,
        recipe=recipe,
        kind=skeleton.kind,
        architecture=skeleton.architecture,
        loader=skeleton.loader,
        source_format=checkpoint.format,
        dtype=TO_RECIPE[skeleton.dtype],
        parameters=sum(weight.numel for weight in weights if weight.action in ("keep", "quantize")),
        source_bytes=sum(info.nbytes for info in checkpoint.stored.infos.values()),
        weights=weights,
        types=tuple(types.type_names(types.BITSANDBYTES, types.COMPRESSED, types.DENSE)),
        loads_in=_loads_in(recipe),
        can_calibrate=not obstacle and types.TYPES[recipe.type].calibrates,
        measures_text=not obstacle and walkable.predicts_text(skeleton),
        side_files=files,
        notes=tuple(format.notes(weights) if format else ()),
    )
    size = Size.of(weights, len(text_blocks(skeleton)), _expert_share(skeleton))
    plan = budget.fit(plan, size, _to_fetch(repos.model, source), setting)
    return replace(plan, notes=(*_notes(plan, repos, skeleton), *plan.notes))


def origin_of(repo: Repo) -> Origin:
    return Origin(repo.name, None if repo.folder else repo.commit, repo.focus, repo.restricted)


def _check_source(source: Source, recipe: Recipe) -> None:
    checkpoint = source.checkpoint
    if types.TYPES[recipe.type].family == types.GGUF:
        fitting = ", ".join(types.type_names(types.BITSANDBYTES, types.COMPRESSED))
        raise BitkilnError(
            f"GGUF for language models is not offered yet: {recipe.type} is for diffusion models. "
            f"For this model use {fitting}."
        )
    if checkpoint.quantized and recipe.type != "none" and not recipe.requantize:
        raise BitkilnError(
            f"{checkpoint.repo.name} is already quantized ({checkpoint.format}), and rounding it "
            "again compounds the loss. Start from its original, or add --requantize."
        )
    if misfit := first_misfit(source.names, source.tensors.infos):
        raise BitkilnError(
            f"The weights do not fit config.json ({source.skeleton.architecture}): {misfit}. "
            "Use the config that was saved with these weights, or download both again."
        )


def _loads_in(recipe: Recipe) -> str:
    if recipe.quant_storage != "uint8":
        return "transformers with bitsandbytes, but not vLLM"
    return types.TYPES[recipe.type].loads_in


def _expert_share(skeleton: Skeleton) -> float:
    config = skeleton.config.get_text_config(decoder=True)
    names = ("num_local_experts", "n_routed_experts", "num_experts")
    counts = (getattr(config, name, None) for name in names)
    experts = next((count for count in counts if isinstance(count, int) and count), 1)
    return min((getattr(config, "num_experts_per_tok", None) or experts) / experts, 1)


def _to_fetch(repo: Repo, source: Source) -> dict[str, int]:
    """Bytes by key. A span that several keys share counts once."""
    absent = {}
    seen = set()
    for key in source.tensors.infos:
        spans = [span for span in source.tensors.spans(key) if span not in seen]
        seen.update(spans)
        absent[key] = bytes_to_fetch(repo, spans)
    return absent


def _notes(plan: Plan, repos: Repos, skeleton: Skeleton) -> list[str]:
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
    if extras := sum(weight.reason == EXTRA for weight in plan.weights):
        notes.append(f"{plan.architecture} does not use {extras} of the tensors; they are copied.")
    if plan.recipe.method == "calibrated" or (plan.measure and plan.measures_text):
        notes += walkable.untested_note(skeleton)
    if problem := read_card(repos.model).problem:
        notes.append(problem)
    return notes
