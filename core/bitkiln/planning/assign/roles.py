"""Each source tensor's role and dtype, and why a format that does not quantize it keeps it."""

import re
from dataclasses import replace

from bitkiln.compat.transformers import fp32_patterns
from bitkiln.formats import vllm
from bitkiln.formats.base import changed
from bitkiln.formats.diffusion.pipeline import under
from bitkiln.formats.reading.source import Component, Model, Source, Whole
from bitkiln.model.experts import holds_experts, stack_is_transposed
from bitkiln.model.names import natural_order
from bitkiln.model.roles import Roles
from bitkiln.numerics.dtypes import DTYPE_NAMES, TORCH_DTYPES
from bitkiln.records.plan import Role, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import FLOATS, FROM_RECIPE, TensorInfo

_REBUILT = re.compile(
    r"\.(attn|attention)\.(bias|masked_bias)$|rotary_emb\.inv_freq$|(^|\.)position_ids$"
)


def describe(source: Source, recipe: Recipe) -> list[Weight]:
    """A record for each tensor, which starts as kept, tied or dropped."""
    if isinstance(source, Whole):
        return [under(name, w) for name in source.parts for w in _of_part(source, name, recipe)]
    keys = sorted(source.tensors.infos, key=natural_order)
    if isinstance(source, Component):
        return [_diffusion_weight(source, key, recipe) for key in keys]
    assert isinstance(source, Model)
    return _mark_ties(list(map(_Transformers(source, recipe).weight, keys)), source)


def _of_part(source: Whole, name: str, recipe: Recipe) -> list[Weight]:
    if name in source.large:
        return describe(source.models[name], recipe)
    infos, wanted = source.parts[name].tensors.infos, FROM_RECIPE.get(recipe.dtype)
    return [
        Weight(
            key=key,
            module=key.rpartition(".")[0],
            shape=info.shape,
            dtype=wanted if wanted and info.dtype in FLOATS else info.dtype,
            action="keep",
            reason="a part of the pipeline that stays dense",
        )
        for key, info in sorted(infos.items(), key=lambda item: natural_order(item[0]))
    ]


class _Transformers:
    def __init__(self, source: Model, recipe: Recipe) -> None:
        self._source = source
        self._auto = recipe.dtype == "auto"
        self._roles = Roles(source.skeleton)
        dtype = TORCH_DTYPES[source.skeleton.dtype]
        self._widened = fp32_patterns(source.skeleton.module, dtype)
        self._experts: dict[tuple[str, TensorInfo], Weight] = {}

    def weight(self, key: str) -> Weight:
        names = self._source.names
        if not names.expert_of(key):
            return self._described(key)
        # The matrices of one stack differ only in their names.
        alike, module = (names.paths[key], self._source.tensors.infos[key]), names.module_of(key)
        if alike not in self._experts:
            self._experts[alike] = self._described(key)
        return changed(self._experts[alike], key=key, module=module, bundle=vllm.fused_name(module))

    def _described(self, key: str) -> Weight:
        names, skeleton = self._source.names, self._source.skeleton
        info, module = self._source.tensors.infos[key], names.module_of(key)
        weight = Weight(
            key=key, module=module, shape=info.shape, dtype=info.dtype, action="keep", role="unused"
        )
        matrix = len(info.shape) == 2 and key.endswith("weight")
        if (path := names.paths.get(key)) is None:
            if _REBUILT.search(key):
                return replace(weight, action="drop", reason="rebuilt on loading")
            linear = matrix and "embed" not in key and "head" not in key
            reason = "not used by the model class, and copied unchanged"
            return replace(weight, reason=reason, linear=linear)
        weight = replace(weight, dtype=self._dtype(path, info))
        if holds_experts(path, skeleton.tensors[path]):
            weight = replace(weight, expert=True, linear=True, bundle=vllm.fused_name(module))
            if names.expert_of(key):
                return replace(weight, role="expert")
            transposed = stack_is_transposed(skeleton, path) != (
                info.shape != tuple(skeleton.tensors[path].shape)
            )
            reason = "experts stored in one tensor"
            return replace(weight, role="stack", reason=reason, transposed=transposed)
        if not matrix or module not in skeleton.linears:
            role, reason = self._roles.of_other(module, len(info.shape))
            return replace(weight, role=role, reason=reason, linear=matrix and role == "router")
        role, reason = self._roles.of_linear(module)
        if role == "linear" and key in names.converted:
            role, reason = "special", "transformers rearranges it on loading"
        return replace(
            weight,
            role=role,
            reason=reason,
            linear=role != "head",
            transposed=skeleton.is_transposed(module),
            bundle=vllm.fused_name(module),
        )

    def _dtype(self, path: str, info: TensorInfo) -> str:
        """The dtype that the stock loader would give it, so that its fp32 tensors stay fp32."""
        wanted = self._source.skeleton.tensors[path]
        if info.dtype not in FLOATS or not wanted.is_floating_point():
            return info.dtype
        if any(re.search(pattern.replace("*", ".*"), path) for pattern in self._widened):
            return "F32"
        if self._auto and info.dtype == "F32" and len(info.shape) < 2:
            return "F32"
        return DTYPE_NAMES[wanted.dtype]


def _mark_ties(weights: list[Weight], source: Model) -> list[Weight]:
    """Where a file holds both of a tied pair, one copy will do, unless the two differ."""
    by_key = {weight.key: weight for weight in weights}
    keys = source.names.keys
    for path, origin in source.skeleton.ties.items():
        if path in keys and origin in keys:
            copy, first = keys[path][0], keys[origin][0]
            if source.look_alike(copy, first):
                by_key[first] = replace(by_key[first], bundle=first)
                by_key[copy] = replace(
                    by_key[copy], action="tie", reason=f"tied to {first}", bundle=first
                )
    return list(by_key.values())


def _diffusion_weight(source: Component, key: str, recipe: Recipe) -> Weight:
    skeleton, info = source.skeleton, source.tensors.infos[key]
    weight = Weight(
        key=key, module=key.rpartition(".")[0], shape=info.shape, dtype=info.dtype, action="keep"
    )
    if key not in skeleton.tensors:
        # One unknown key makes diffusers take a file for another layout, and try to convert it.
        return replace(weight, action="drop", role="unused", reason="not used by the model class")
    if info.dtype in FLOATS:
        wide = skeleton.stays_fp32(key) or (recipe.dtype == "auto" and info.dtype == "F32")
        weight = replace(weight, dtype="F32" if wide else source.dtype)
    linear, reason = skeleton.is_linear(key), skeleton.reason_to_keep(key) or ""
    role: Role = "linear" if not reason else "special" if linear else "other"
    return replace(weight, linear=linear, role=role, reason=reason)
