"""A source opened for work: its dense tensors, with any adapter merged, and what they mean."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from bitkiln.formats.reading.checkpoint import Checkpoint, open_checkpoint
from bitkiln.formats.reading.packed import Unpacked
from bitkiln.model.adapter.adapter import Adapter
from bitkiln.model.config import check_counts, needs_remote_code
from bitkiln.model.diffusion import DIFFUSION, DiffusionSkeleton, is_diffusers_config
from bitkiln.model.names import Names, first_misfit
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import FLOATS, FROM_RECIPE
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.source import TensorSource


@dataclass(frozen=True)
class Repos:
    model: Repo
    adapter: Repo | None = None

    @property
    def all(self) -> list[Repo]:
        return [self.model, self.adapter] if self.adapter else [self.model]


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    adapter: Adapter | None
    config: dict[str, Any]
    code: dict[str, bytes] | None
    """The repo's Python files, when the model needs them and the user trusts them."""
    tensors: TensorSource
    skeleton: Skeleton
    names: Names

    @property
    def kind(self) -> str:
        return self.skeleton.kind

    @property
    def dtype(self) -> str:
        return self.skeleton.dtype

    def first_misfit(self) -> str | None:
        return first_misfit(self.names, self.tensors.infos)


@dataclass(frozen=True)
class Component:
    """One model of a diffusers pipeline."""

    checkpoint: Checkpoint
    config: dict[str, Any]
    tensors: TensorSource
    skeleton: DiffusionSkeleton
    dtype: str
    kind: str = DIFFUSION
    adapter: None = None
    code: None = None

    def first_misfit(self) -> str | None:
        return self.skeleton.first_misfit(self.tensors.infos)


def open_source(repos: Repos, recipe: Recipe, *, pickles: bool) -> Source | Component:
    """Reads configs and headers only. The skeleton has the dtype that the recipe asks for."""
    checkpoint = open_checkpoint(repos.model, pickles=pickles)
    if checkpoint.unknown:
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
    dtype = FROM_RECIPE.get(recipe.dtype) or main_dtype(tensors)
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
    skeleton = Skeleton(config, FROM_RECIPE.get(recipe.dtype) or main_dtype(tensors), code)
    names = Names(skeleton, tensors.infos)
    if isinstance(tensors, Unpacked):
        _give_shapes(tensors, names)
    if adapter:
        tensors = adapter.merge(tensors, names)
        names = Names(skeleton, tensors.infos)
    return Source(checkpoint, adapter, config, code, tensors, skeleton, names)


def main_dtype(tensors: TensorSource) -> str:
    """The dtype of most weights. A config's word on this is often stale."""
    counts: Counter[str] = Counter()
    for info in tensors.infos.values():
        if info.dtype in FLOATS:
            counts["F32" if info.dtype == "F64" else info.dtype] += info.numel
    return counts.most_common(1)[0][0] if counts else "F32"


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
