"""Deciding what becomes of each source tensor."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from bitkiln.formats import vllm
from bitkiln.formats.base import Format, kept
from bitkiln.model import internals
from bitkiln.model.experts import holds_experts
from bitkiln.model.names import natural_order
from bitkiln.model.roles import HEAD, ROUTER, Roles
from bitkiln.numerics.dtypes import DTYPE_NAMES, TORCH_DTYPES
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import FLOATS, TensorInfo
from bitkiln.source.open import Source

EXTRA = "not used by the model class, and copied unchanged"
_REBUILT = re.compile(
    r"\.(attn|attention)\.(bias|masked_bias)$|rotary_emb\.inv_freq$|(^|\.)position_ids$"
)


def decide(source: Source, recipe: Recipe, format: Format | None) -> tuple[Weight, ...]:
    judge = _Judge(source, recipe)
    weights = [judge.weight(key) for key in sorted(source.tensors.infos, key=natural_order)]
    weights = apply_keep(_mark_ties(weights, source), recipe.keep, list(source.skeleton.linears))
    if format:
        weights = _keep_bundles_whole(format.assign(_keep_bundles_whole(weights), source.skeleton))
        require_something_quantized(weights)
    else:
        weights = [kept(w, "the type is none") if w.action == "quantize" else w for w in weights]
    return tuple(replace(weight, output_bytes=_output_bytes(weight, format)) for weight in weights)


class _Judge:
    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._source = source
        self._auto = recipe.dtype == "auto"
        self._roles = Roles(source.skeleton)
        dtype = TORCH_DTYPES[source.skeleton.dtype]
        self._widened = internals.fp32_patterns(source.skeleton.module, dtype)

    def weight(self, key: str) -> Weight:
        names, skeleton = self._source.names, self._source.skeleton
        info, module, path = (
            self._source.tensors.infos[key],
            names.module_of(key),
            names.paths.get(key),
        )
        matrix = len(info.shape) == 2 and key.endswith("weight")
        if path is None:
            if _REBUILT.search(key):
                return Weight(key, module, info.shape, info.dtype, "drop", "rebuilt on loading")
            linear = matrix and "embed" not in key and "head" not in key
            return Weight(key, module, info.shape, info.dtype, "keep", EXTRA, linear=linear)
        weight = Weight(key, module, info.shape, self._dtype(path, info), "quantize")
        if holds_experts(path, skeleton.tensors[path]):
            weight = replace(weight, expert=True, linear=True, bundle=vllm.fused_name(module))
            return weight if names.expert_of(key) else kept(weight, "experts stored in one tensor")
        if not matrix or module not in skeleton.linears:
            reason = self._describe(module, info)
            return replace(kept(weight, reason), linear=matrix and reason == ROUTER)
        because = self._roles.reason_to_keep(module)
        if key in names.converted:
            because = because or "transformers rearranges it on loading"
        weight = replace(
            weight,
            linear=because != HEAD,
            transposed=skeleton.is_transposed(module),
            bundle=vllm.fused_name(module),
        )
        return kept(weight, because) if because else weight

    def _describe(self, module: str, info: TensorInfo) -> str:
        if self._roles.is_embedding(module):
            return "embedding"
        if self._roles.is_router(module):
            return ROUTER
        return "norm or bias" if len(info.shape) < 2 else "not a linear layer"

    def _dtype(self, path: str, info: TensorInfo) -> str:
        """What the stock loader would hold it as, so that nothing that it keeps wide narrows."""
        wanted = self._source.skeleton.tensors[path]
        if info.dtype not in FLOATS or not wanted.is_floating_point():
            return info.dtype
        if any(re.search(pattern.replace("*", ".*"), path) for pattern in self._widened):
            return "F32"
        if self._auto and info.dtype == "F32" and len(info.shape) < 2:
            return "F32"
        return DTYPE_NAMES[wanted.dtype]


def _mark_ties(weights: list[Weight], source: Source) -> list[Weight]:
    """Where a file holds both of a tied pair, one copy will do, unless the two differ."""
    by_key = {weight.key: weight for weight in weights}
    keys, tensors = source.names.keys, source.tensors
    for path, origin in source.skeleton.ties.items():
        if path in keys and origin in keys:
            copy, first = keys[path][0], keys[origin][0]
            samples = {tensors.sample(copy), tensors.sample(first)}
            if tensors.infos[copy] == tensors.infos[first] and (
                None in samples or len(samples) == 1
            ):
                by_key[first] = replace(by_key[first], bundle=first)
                by_key[copy] = replace(
                    by_key[copy], action="tie", reason=f"tied to {first}", bundle=first
                )
    return list(by_key.values())


def apply_keep(weights: list[Weight], patterns: Sequence[str], layers: list[str]) -> list[Weight]:
    """`layers` are the model's linear layers, of which a tied one has no tensor of its own."""
    for pattern in patterns:
        hits = [
            _matches(pattern, weight.module) or _matches(pattern, weight.key) for weight in weights
        ]
        if not any(hits) and not any(_matches(pattern, layer) for layer in layers):
            example = next((w.module for w in weights if w.action == "quantize"), "lm_head")
            raise BitkilnError(
                f"--keep {pattern[:200]} matches no layer. Give a path such as {example}, whole "
                f"parts of one such as {example.rpartition('.')[2]}, or a glob."
            )
        weights = [
            kept(weight, f"--keep {pattern}") if hit and weight.action == "quantize" else weight
            for weight, hit in zip(weights, hits, strict=True)
        ]
    return weights


def _matches(pattern: str, name: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _keep_bundles_whole(weights: list[Weight]) -> list[Weight]:
    dense = {weight.bundle for weight in weights if weight.action == "keep" and weight.bundle}
    return [
        kept(weight, "vLLM fuses it with a layer that stays dense")
        if weight.action == "quantize" and weight.bundle in dense
        else weight
        for weight in weights
    ]


def require_something_quantized(weights: Sequence[Weight]) -> None:
    if not any(weight.action == "quantize" for weight in weights):
        linear = sorted((weight for weight in weights if weight.linear), key=lambda w: -w.numel)
        reasons = list(dict.fromkeys(weight.reason for weight in linear))[:3]
        why = "; ".join(reasons) or "none is linear"
        raise BitkilnError(
            f"No layer of this model would be quantized ({why}). "
            "Keep fewer layers, try another type, or use --type none to change only the dtype."
        )


def _output_bytes(weight: Weight, format: Format | None) -> int:
    if format and weight.action == "quantize":
        return sum(info.nbytes for info in format.layout(*weight.matrix, weight.group).values())
    return TensorInfo(weight.shape, weight.dtype).nbytes if weight.action == "keep" else 0
