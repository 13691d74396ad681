"""A denoiser in nf4, fp4 or int8, as diffusers saves one with bitsandbytes."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from bitkiln.compat.diffusers import fp32_modules
from bitkiln.formats.base import Codec, expect, failed, kept
from bitkiln.formats.bitsandbytes.codecs import STATE
from bitkiln.formats.bitsandbytes.write import codecs_of, settings_of
from bitkiln.formats.diffusion.base import SENSITIVE, Diffusers
from bitkiln.formats.reading.source import Component
from bitkiln.formats.shards import Shards
from bitkiln.model.diffusion import is_in_a_block
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.diffusers import STEM


class DiffusersBitsandbytes(Diffusers, Shards[Component]):
    stem = STEM
    always_measures = True

    @property
    def loads_in(self) -> str:
        return "diffusers with bitsandbytes, on a GPU"

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        return codecs_of(self.recipe, weight.dtype)

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        weights = super().assign(weights)
        inner = [w.module for w in weights if w.codec and is_in_a_block(w.key)]
        # The loader cannot skip Flux's last proj_out without that of every block.
        weights = [
            kept(w, SENSITIVE)
            if w.codec
            and not is_in_a_block(w.key)
            and not any(_is_skipped(other, [w.module]) for other in inner)
            else w
            for w in weights
        ]
        skips = self._skips(weights)
        return [
            kept(w, "diffusers skips it along with a layer of the same name")
            if w.codec and _is_skipped(w.module, skips)
            else w
            for w in weights
        ]

    def config(self, plan: Plan) -> dict[str, Any]:
        settings = settings_of(self.recipe, self.source.dtype, self._skips(plan.weights))
        return super().config(plan) | {"quantization_config": settings}

    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        stored = {weight.key: weight for weight in plan.weights if weight.action != "drop"}
        self.loaded_skeleton(folder, stored)
        skips = self._skips(plan.weights)
        for weight in stored.values():
            if weight.linear and _is_skipped(weight.module, skips) == bool(weight.codec):
                raise failed(f"diffusers would take {weight.module} for another type")
            for name, info in self.layout(weight).items():
                found = written.get(name)
                expect(name, found, found if found and STATE in name else info)
        return []

    def _skips(self, weights: Sequence[Weight]) -> list[str]:
        dense = [weight.module for weight in weights if weight.linear and not weight.codec]
        return dense + fp32_modules(self.source.skeleton.module)


def _is_skipped(module: str, skips: Collection[str]) -> bool:
    """By the rule of diffusers' loader."""
    leaf = module.rpartition(".")[2]
    return any(skip in (module, leaf) or f"{skip}." in module for skip in skips)
