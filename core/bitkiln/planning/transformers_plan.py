"""What becomes of a transformers model, before that is fitted to the machine."""

from bitkiln.formats.registry import format_for
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.walk import supported
from bitkiln.model.walk.replay import text_blocks
from bitkiln.planning.draft import Draft
from bitkiln.planning.estimate import Size
from bitkiln.planning.weights import decide
from bitkiln.records import types
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import Recipe
from bitkiln.source.open import Source
from bitkiln.source.side_files import has_tokenizer


def draft(source: Source, recipe: Recipe, files: tuple[str, ...]) -> Draft:
    skeleton, fitting = source.skeleton, types.type_names(types.BITSANDBYTES, types.COMPRESSED)
    if types.TYPES[recipe.type].family == types.GGUF:
        raise BitkilnError(
            f"GGUF for language models is not offered yet: {recipe.type} is for diffusion models. "
            f"For this model use {', '.join(fitting)}."
        )
    format = format_for(recipe, skeleton.dtype)
    weights = decide(source, recipe, format)
    obstacle = supported.obstacle(skeleton) or (
        None if has_tokenizer(files) else "it has no tokenizer"
    )
    if obstacle and recipe.method == "calibrated":
        raise BitkilnError(
            f"This {skeleton.model_type} model cannot be calibrated, because {obstacle}. "
            "Use --method nearest."
        )
    return Draft(
        loader=skeleton.loader,
        weights=weights,
        types=(*fitting, "none"),
        size=Size.of(weights, len(text_blocks(skeleton)), _expert_share(skeleton)),
        notes=tuple(format.notes(weights) if format else ()),
        walk_notes=tuple(supported.untested_note(skeleton)),
        can_calibrate=not obstacle and types.TYPES[recipe.type].calibrates,
        measures_text=not obstacle and supported.predicts_text(skeleton),
    )


def _expert_share(skeleton: Skeleton) -> float:
    config = skeleton.config.get_text_config(decoder=True)
    names = ("num_local_experts", "n_routed_experts", "num_experts")
    counts = (getattr(config, name, None) for name in names)
    experts = next((count for count in counts if isinstance(count, int) and count), 1)
    return min((getattr(config, "num_experts_per_tok", None) or experts) / experts, 1)
