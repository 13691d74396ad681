"""Opening a model, and its adapter, from configs and headers."""

from dataclasses import dataclass

from bitkiln.formats.reading.checkpoint import Checkpoint, open_checkpoint
from bitkiln.formats.reading.packed import Unpacked
from bitkiln.formats.reading.source import Component, Source
from bitkiln.model.adapter.adapter import Adapter
from bitkiln.model.config import check_counts, needs_remote_code
from bitkiln.model.diffusion import DiffusionSkeleton, is_diffusers_config
from bitkiln.model.names import Names
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import FROM_RECIPE, commonest_dtype
from bitkiln.source.beside import SideFiles
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.source import TensorSource


@dataclass(frozen=True)
class Repos:
    model: Repo
    adapter: Repo | None = None

    @property
    def all(self) -> list[Repo]:
        return [self.model, self.adapter] if self.adapter else [self.model]


def open_source(repos: Repos, recipe: Recipe, *, pickles: bool) -> Source | Component:
    """Reads configs and headers only. The skeleton has the dtype that the recipe asks for."""
    checkpoint = open_checkpoint(repos.model, pickles=pickles)
    if checkpoint.problem:
        raise BitkilnError(
            f"{checkpoint.problem.rstrip('.')}, so bitkiln cannot read its weights. "
            "Use the unquantized original."
        )
    if not is_diffusers_config(checkpoint.config):
        return _transformers_source(checkpoint, repos, recipe, pickles)
    if repos.adapter:
        raise BitkilnError(
            "bitkiln merges no adapters into diffusion models. Leave --adapter out, and call the "
            "pipeline's load_lora_weights, or save the pipeline after its fuse_lora."
        )
    config, tensors = checkpoint.config, checkpoint.tensors
    dtype = _dtype(recipe, tensors)
    skeleton = DiffusionSkeleton(config)
    if isinstance(tensors, Unpacked):
        for key in tensors.packed.keys() & skeleton.tensors.keys():
            tensors.reshape(key, tuple(skeleton.tensors[key].shape), transposed=False)
    return Component(checkpoint, config, tensors, skeleton, dtype)


def _transformers_source(
    checkpoint: Checkpoint, repos: Repos, recipe: Recipe, pickles: bool
) -> Source:
    config, tensors = checkpoint.config, checkpoint.tensors
    check_counts(config)
    code = _code(checkpoint) if recipe.trust_remote_code and needs_remote_code(config) else None
    adapter = Adapter(repos.adapter, pickles=pickles) if repos.adapter else None
    if adapter:
        config = adapter.adapt_config(config)
    skeleton = Skeleton(config, _dtype(recipe, tensors), code)
    names = Names(skeleton, tensors.infos)
    if isinstance(tensors, Unpacked):
        _give_shapes(tensors, names)
    if adapter:
        tensors = adapter.merge(tensors, names)
        names = Names(skeleton, tensors.infos)
    beside = SideFiles(repos, checkpoint, skeleton)
    return Source(checkpoint, adapter, config, code, tensors, skeleton, names, beside)


def _dtype(recipe: Recipe, tensors: TensorSource) -> str:
    """For `auto`, that of most weights. A config's word on this is often stale."""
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
