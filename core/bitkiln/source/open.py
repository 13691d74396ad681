"""Opening a model, and its adapter, from configs and headers."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bitkiln.compat.transformers import method_sources
from bitkiln.formats.diffusion.originals import as_in_diffusers
from bitkiln.formats.reading.checkpoint import Checkpoint, open_checkpoint
from bitkiln.formats.reading.packed import Unpacked
from bitkiln.formats.reading.source import Component, Model, Source
from bitkiln.model import classes
from bitkiln.model.adapter.adapter import Adapter
from bitkiln.model.adapter.settings import CONFIG
from bitkiln.model.config import check_counts
from bitkiln.model.diffusion import DiffusionSkeleton, is_diffusers_config
from bitkiln.model.names import Names, missing_paths, unused_weights
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.stacks import Stacked
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import FROM_RECIPE, commonest_dtype
from bitkiln.records.types import TYPES
from bitkiln.source.beside import RepoSideFiles
from bitkiln.source.headless import headless
from bitkiln.source.pipeline import open_pipeline
from bitkiln.source.repos import Repos, same_place
from bitkiln.storage.tensors.diffusers import pipeline_root
from bitkiln.storage.tensors.source import TensorSource


def open_source(repos: Repos, recipe: Recipe, *, pickles: bool) -> Source:
    """Reads configs and headers only. The skeleton has the dtype that the recipe asks for."""
    how = recipe.dtype, recipe.trust_remote_code, recipe.include, pickles
    if how not in repos.opened:
        repos.opened[how] = _open(repos, recipe, pickles)
    return repos.opened[how].with_experts(split=TYPES[recipe.type].splits_experts)


def _open(repos: Repos, recipe: Recipe, pickles: bool) -> Source:
    if (root := pipeline_root(repos.model)) is not None:
        opened = partial(open_model, Repos(repos.model), recipe=recipe, pickles=pickles)
        return open_pipeline(repos, root, recipe, pickles, opened)
    checkpoint = open_checkpoint(repos.model, pickles=pickles, include=recipe.include)
    return open_model(repos, checkpoint, recipe, pickles)


def open_model(repos: Repos, checkpoint: Checkpoint, recipe: Recipe, pickles: bool) -> Source:
    checkpoint.require_readable()
    if not is_diffusers_config(checkpoint.config):
        return _transformers_source(checkpoint, repos, recipe, pickles)
    if repos.adapter:
        raise BitkilnError(
            "A LoRA is merged into a whole pipeline, and this is one component. Give the "
            "pipeline as the source, or leave ",
            Option("adapter"),
            " out.",
        )
    config, tensors = checkpoint.config, checkpoint.tensors
    dtype = _dtype(recipe, tensors)
    skeleton = DiffusionSkeleton(config)
    if isinstance(tensors, Unpacked):
        for key in tensors.packed.keys() & skeleton.tensors.keys():
            tensors.reshape(key, tuple(skeleton.tensors[key].shape), transposed=False)
    tensors = as_in_diffusers(tensors, skeleton)
    return Component(
        checkpoint=checkpoint, config=config, tensors=tensors, skeleton=skeleton, dtype=dtype
    )


def _transformers_source(
    checkpoint: Checkpoint, repos: Repos, recipe: Recipe, pickles: bool
) -> Model:
    """The repo's own code is run only if it is trusted and transformers' class does not fit."""
    config, trusted = checkpoint.config, recipe.trust_remote_code
    check_counts(config)
    own = classes.declares_own_class(config)
    if trusted and (own or classes.needs_remote_code(config)):
        return _build(checkpoint, config, _code(checkpoint), repos, recipe, pickles)
    if not classes.stock_class(classes.declared(config), str(config.get("model_type"))):
        config = _with_fitting_class(config, checkpoint.tensors)
    source = _build(checkpoint, config, None, repos, recipe, pickles)
    if not own:
        source = headless(
            source, lambda bare: _build(checkpoint, bare, None, repos, recipe, pickles)
        )
    if classes.offered_classes(config) and (misfit := source.first_misfit()):
        if not trusted:
            raise BitkilnError(f"With transformers' class, {misfit}. ", classes.untrusted().message)
        return _build(checkpoint, checkpoint.config, _code(checkpoint), repos, recipe, pickles)
    if own and unused_weights(source.names, source.tensors.infos):
        raise classes.untrusted()
    note = (
        f"The config names a class in the repo's own code, which was not run. The weights fit "
        f"{source.skeleton.architecture}, and any calibration and figures are of that class."
    )
    return replace(source, notes=(*source.notes, note)) if own else source


def _build(
    checkpoint: Checkpoint,
    config: dict[str, Any],
    code: dict[str, bytes] | None,
    repos: Repos,
    recipe: Recipe,
    pickles: bool,
) -> Model:
    tensors, adapter = checkpoint.tensors, None
    if repos.adapter:
        files = {name.removeprefix(checkpoint.prefix) for name in repos.model.files}
        built_in = same_place(repos.model, repos.adapter)
        adapter = Adapter(repos.adapter, pickles=pickles, base_files=None if built_in else files)
        config = adapter.adapt_config(config, code, tensors.infos)
    skeleton = Skeleton(config, _dtype(recipe, tensors), code)
    names = Names(skeleton, tensors.infos)
    if isinstance(tensors, Unpacked):
        _give_shapes(tensors, names)
    if names.loose:
        tensors = Stacked(tensors, names)
        names = Names(skeleton, tensors.infos)
    notes = []
    if checkpoint.stale_method:
        notes.append(
            f"config.json says {checkpoint.stale_method}, but every weight is dense. "
            "Its quantization_config is left out."
        )
    if adapter:
        notes += _built_in_notes(skeleton) if adapter.built_in else []
        tensors = adapter.merge(tensors, names)
        names, notes = Names(skeleton, tensors.infos), notes + adapter.notes
    beside = RepoSideFiles(repos, lambda: source, pickles)
    source: Model = Model(
        checkpoint=checkpoint,
        config=config,
        tensors=tensors,
        skeleton=skeleton,
        dtype=skeleton.dtype,
        adapter=adapter,
        code=code,
        notes=tuple(notes),
        names=names,
        beside=beside,
        reads_weights=bool(repos.model.folder) or not repos.previews,
    )
    return source


def _built_in_notes(skeleton: Skeleton) -> list[str]:
    methods = method_sources([type(skeleton.module)], "__init__")
    if any("disable_adapters" in method for method in methods):
        raise BitkilnError(
            f"{skeleton.architecture} turns its adapter ({CONFIG}) on and off as it runs, so it "
            "cannot be merged. Give a copy of the model without the adapter's two files, and put "
            "those into the output."
        )
    return [
        f"The model's own folder has an adapter, which transformers puts on top of its weights. "
        f"If those hold it already, remove {CONFIG}."
    ]


def _with_fitting_class(config: dict[str, Any], tensors: TensorSource) -> dict[str, Any]:
    """If the config names no known class, take the closest one that lacks no tensor."""
    usual, closest, fewest = Skeleton(config), config, math.inf
    for name in dict.fromkeys([usual.architecture, *classes.stock_classes(usual.model_type)]):
        named = config | {"architectures": [name]}
        with suppress(BitkilnError):
            names = Names(usual if name == usual.architecture else Skeleton(named), tensors.infos)
            unused = len(unused_weights(names, tensors.infos))
            if unused < fewest and not missing_paths(names):
                closest, fewest = named, unused
        if not fewest:
            break
    return closest


def _dtype(recipe: Recipe, tensors: TensorSource) -> str:
    """For `auto`, the dtype of most weights, since a config's is often stale."""
    return FROM_RECIPE.get(recipe.dtype) or commonest_dtype(tensors.infos.values()) or "F32"


def _code(checkpoint: Checkpoint) -> dict[str, bytes]:
    repo, prefix = checkpoint.repo, checkpoint.prefix
    beside = (name.removeprefix(prefix) for name in repo.files if name.startswith(prefix))
    return {
        name: repo.read(prefix + name)
        for name in beside
        if name.endswith(".py") and "/" not in name
    }


def _give_shapes(tensors: Unpacked, names: Names) -> None:
    for key in tensors.packed:
        if key in names.paths and key not in names.converted:
            shape = tuple(names.skeleton.tensors[names.paths[key]].shape)
            tensors.reshape(key, shape, names.skeleton.is_transposed(names.module_of(key)))
