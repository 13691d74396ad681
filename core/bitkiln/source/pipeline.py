"""Opening a diffusers pipeline as one source."""

from collections.abc import Callable
from dataclasses import replace

from bitkiln.formats.reading.checkpoint import Checkpoint, open_checkpoint
from bitkiln.formats.reading.source import Component, Model, Source, Whole
from bitkiln.model.adapter.pipelines import Lora
from bitkiln.model.diffusion import pipeline_class
from bitkiln.records.errors import BitkilnError, Interrupted
from bitkiln.records.recipe import Recipe
from bitkiln.source.repos import Repos
from bitkiln.storage.local_paths import without_paths
from bitkiln.storage.tensors.diffusers import PIPELINE_FILE, is_denoiser, listed_parts
from bitkiln.storage.tensors.prefixed import Prefixed
from bitkiln.storage.text_files import read_json

# A text encoder is quantized from this share of the pipeline's weights, or from this many.
_LARGE_SHARE, _LARGE = 1 / 8, 10**9


def open_pipeline(
    repos: Repos, root: str, recipe: Recipe, pickles: bool, opened: Callable[[Checkpoint], Source]
) -> Whole:
    repo, parts, models = repos.model, dict[str, Checkpoint](), dict[str, Source]()
    for name in listed_parts(repo, root):
        if is_denoiser(name) or f"{root}{name}/config.json" in repo.files:
            parts[name] = open_checkpoint(repo, pickles=pickles, folder=f"{root}{name}/")
            parts[name].require_readable()
        if is_denoiser(name):
            models[name] = opened(parts[name])
        elif name.startswith("text_encoder") and (model := _if_known(parts.get(name), opened)):
            models[name] = model
    first = next(iter(models.values()))
    if not isinstance(first, Component):
        raise BitkilnError(f"The denoiser of {repo.name} is not one of diffusers' models.")
    index, lora = without_paths(read_json(repo, root + PIPELINE_FILE)), None
    if repos.adapter:
        if not hasattr(kind := pipeline_class(index.get("_class_name")), "lora_state_dict"):
            raise BitkilnError("diffusers loads no LoRA into this pipeline.", about="adapter")
        lora = Lora(repos.adapter, kind, first.skeleton.module)
        models = {name: _with_lora(name, model, lora) for name, model in models.items()}
        lora.check_all_placed()
    tensors = Prefixed({name: models.get(name, own).tensors for name, own in parts.items()})
    sizes = {n: sum(info.numel for info in own.tensors.infos.values()) for n, own in parts.items()}
    least = min(_LARGE, _LARGE_SHARE * sum(sizes.values()))
    quantized = next((own for own in parts.values() if own.rounded), first.checkpoint)
    stored = Prefixed({name: own.stored for name, own in parts.items()})
    return Whole(
        checkpoint=replace(quantized, stored=stored, prefix=root, include=recipe.include),
        config=first.config,
        tensors=tensors,
        skeleton=first.skeleton,
        dtype=first.dtype,
        root=root,
        index=index,
        parts=parts,
        models=models,
        large=tuple(name for name in models if is_denoiser(name) or sizes[name] >= least),
        lora=lora,
    )


def _if_known(part: Checkpoint | None, opened: Callable[[Checkpoint], Source]) -> Model | None:
    """A text encoder that transformers does not build is copied as it is."""
    try:
        model = opened(part) if part else None
    except Interrupted:
        raise
    except BitkilnError:
        return None
    return model if isinstance(model, Model) and not model.first_misfit() else None


def _with_lora(name: str, model: Source, lora: Lora) -> Source:
    keys = {key: key for key in model.tensors.infos}
    if isinstance(model, Model):
        keys |= {path: key for key, path in model.names.paths.items()}
    return replace(model, tensors=lora.merged(name, model.tensors, keys))
