"""What becomes of a diffusers component, before that is fitted to the machine."""

import re
from dataclasses import replace

from bitkiln.formats.base import kept
from bitkiln.formats.gguf.write import Gguf
from bitkiln.model.names import natural_order
from bitkiln.output.gguf_part import CHUNK
from bitkiln.planning.draft import Draft
from bitkiln.planning.estimate import Size
from bitkiln.planning.shards import split
from bitkiln.planning.weights import apply_keep, require_something_quantized
from bitkiln.records import types
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Part, Pipeline, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import FLOATS, TensorInfo
from bitkiln.source.open import Component
from bitkiln.storage.tensors.diffusers import PIPELINE_FILE, STEM, needed_variant, with_its_pipeline


def draft(source: Component, recipe: Recipe, files: tuple[str, ...]) -> Draft:
    skeleton, obstacle = source.skeleton, _obstacle(source)
    offered = ("none",) if obstacle else (*types.type_names(types.GGUF), "none")
    if recipe.type not in offered:
        problem = obstacle or f"{recipe.type} is not for diffusion models"
        raise BitkilnError(f"{problem}. For this model use --type {', '.join(offered)}.")
    format = None if recipe.type == "none" else Gguf.of(recipe.type)
    weights, pipeline = _decide(source, recipe, format), _pipeline(source)
    size = Size.of(weights, 1, 1)
    return Draft(
        loader=skeleton.architecture,
        weights=weights,
        types=offered,
        size=replace(size, largest=min(size.largest, CHUNK)) if format else size,
        notes=tuple(format.notes() if format else [f"{obstacle}."] if obstacle else ()),
        always_measures=bool(format),
        parts=_parts(weights, pipeline, format),
        pipeline=pipeline,
    )


def _obstacle(source: Component) -> str | None:
    """Why diffusers could not load a GGUF file of this model."""
    skeleton = source.skeleton
    if not skeleton.loads_from_single_file:
        return f"diffusers cannot load a {skeleton.architecture} from a single file such as a GGUF"
    for key, tensor in skeleton.tensors.items():
        if not tensor.is_floating_point():
            return f"{key} holds integers, which diffusers cannot load from a GGUF file"
    return None


def _decide(source: Component, recipe: Recipe, format: Gguf | None) -> tuple[Weight, ...]:
    keys = sorted(source.tensors.infos, key=natural_order)
    weights = apply_keep([_weight(source, key, recipe) for key in keys], recipe.keep, [])
    if not format:
        return tuple(map(_dense, weights))
    weights = format.assign(weights)
    require_something_quantized(weights)
    return tuple(weights)


def _weight(source: Component, key: str, recipe: Recipe) -> Weight:
    skeleton, info = source.skeleton, source.tensors.infos[key]
    weight = Weight(key, key.rpartition(".")[0], info.shape, info.dtype, "quantize")
    if key not in skeleton.tensors:
        # One unknown key makes diffusers take a file for another layout, and try to convert it.
        return replace(weight, action="drop", reason="not used by the model class")
    if info.dtype in FLOATS:
        wide = skeleton.stays_fp32(key) or (recipe.dtype == "auto" and info.dtype == "F32")
        weight = replace(weight, dtype="F32" if wide else source.dtype)
    weight = replace(weight, linear=skeleton.is_linear(key))
    return kept(weight, reason) if (reason := skeleton.reason_to_keep(key)) else weight


def _dense(weight: Weight) -> Weight:
    if weight.action == "drop":
        return weight
    weight = kept(weight, weight.reason or "the type is none")
    return replace(weight, output_bytes=TensorInfo(weight.shape, weight.dtype).nbytes)


def _parts(
    weights: tuple[Weight, ...], pipeline: Pipeline, format: Gguf | None
) -> tuple[Part, ...]:
    keys = tuple(weight.key for weight in weights if weight.action != "drop")
    if format:
        return (Part(f"{pipeline.component}-{format.kind}.gguf", keys),)
    shards = split(weights, dict.fromkeys(keys, 0))
    return tuple(replace(part, file=STEM + part.file.removeprefix("model")) for part in shards)


def _pipeline(source: Component) -> Pipeline:
    home, prefix = with_its_pipeline(source.checkpoint.repo, source.checkpoint.prefix)
    root, _, component = prefix.rstrip("/").rpartition("/")
    # A pipeline on the Hub is loaded by its id, so only one at the top of its repo has a name.
    if root or PIPELINE_FILE not in home.files or not re.fullmatch(r"[a-z]\w*", component, re.A):
        return Pipeline("unet" if "UNet" in source.skeleton.architecture else "transformer")
    others = sorted({name[: name.find("/") + 1] for name in home.files} - {"", prefix})
    variants = (needed_variant(home.files, other) for other in others)
    return Pipeline(
        component,
        home.name,
        str(home.folder) if home.folder else None,
        next(filter(None, variants), None),
    )
