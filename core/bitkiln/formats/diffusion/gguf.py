"""A diffusion model as one GGUF file, under diffusers' own keys."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bitkiln.formats.base import Codec, Peak, expect, failed, kept
from bitkiln.formats.diffusion.base import SENSITIVE, Diffusers, Loading, pipeline_of
from bitkiln.formats.gguf import DIFFUSERS
from bitkiln.formats.gguf.codecs import CODECS, holds
from bitkiln.formats.gguf.llama_cpp.mixes import FALLBACKS
from bitkiln.formats.gguf.write import GgufFile, kind_of, widened_note
from bitkiln.formats.reading.source import Component
from bitkiln.model.diffusion import is_in_a_block
from bitkiln.model.original_keys import places_of
from bitkiln.records.plan import Plan, Shard, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.gguf.read import read_file

_WITH_ZERO = ("Q8_0", "Q5_0", "Q4_0")
_WIDER = ("Q3_K", "Q4_K", "Q5_K", "Q6_K")
_STEPS = {"M": 1, "L": 2}
_VALUES_OR_DOWN = re.compile(r"(to_v|add_v_proj|net\.2)$")


class DiffusersGguf(Diffusers, GgufFile[Component]):
    always_measures = True

    @classmethod
    def obstacle(cls, source: Component) -> str | None:
        skeleton = source.skeleton
        if not skeleton.loads_from_single_file:
            name = skeleton.architecture
            return f"diffusers cannot load a {name} from a single file such as a GGUF"
        for key, tensor in skeleton.tensors.items():
            if not tensor.is_floating_point():
                return f"{key} holds integers, which diffusers cannot load from a GGUF file"
        return None

    @property
    def architecture(self) -> str:
        return self.source.skeleton.architecture

    @property
    def loads_in(self) -> str:
        return DIFFUSERS

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        if self.label in _WITH_ZERO or self._spares_ends:
            return []
        return [
            f"{self.recipe.type} has no exact zero, so the zeros of a pruned model become small "
            "values. These types keep them: q8_0, q5_0, q4_0."
        ]

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        kind, _, size = self.label.partition("_K_")
        name = f"{kind}_K" if size else kind
        if self._is_sensitive(weight) and name in _WIDER:
            name = _WIDER[min(_WIDER.index(name) + _STEPS.get(size, 0), len(_WIDER) - 1)]
        return [CODECS[own] for own in dict.fromkeys([name, FALLBACKS.get(name, name)])]

    def _is_sensitive(self, weight: Weight) -> bool:
        return bool(_VALUES_OR_DOWN.search(weight.module))

    @property
    def _spares_ends(self) -> bool:
        return "K" in self.label or self.label.startswith("IQ")

    def obstacle_in(self, runtime: str) -> str | None:
        if runtime != "comfyui" or places_of(self.source.skeleton):
            return None
        return (
            "bitkiln knows the original keys of Flux, SD3, Qwen-Image and Wan, and not those of "
            f"this {self.source.skeleton.architecture}"
        )

    def recipe_for(self, runtime: str | None) -> Recipe:
        return replace(self.recipe, original_keys=True) if runtime == "comfyui" else self.recipe

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        weights = [
            kept(w, SENSITIVE)
            if w.action == "quantize" and self._spares_ends and not is_in_a_block(w.key)
            else w
            for w in weights
        ]
        # diffusers takes a BF16 tensor for a quantized one, and crashes on it.
        return [
            w if w.codec or w.dtype == "F32" else replace(w, dtype="F16" if w.shape[1:] else "F32")
            for w in super().assign(weights)
        ]

    def revised(self, weight: Weight, peak: Peak) -> Weight:
        if kind_of(weight) == "F32" or holds(kind_of(weight), peak(weight.key)):
            return weight
        return replace(kept(weight, "fp16 cannot hold its values"), dtype="F32")

    def shards(self, groups: Sequence[Sequence[Weight]]) -> tuple[Shard, ...]:
        return (Shard(file=self.file, keys=tuple(weight.key for weight in groups[0])),)

    @cached_property
    def file(self) -> str:
        return f"{pipeline_of(self.source).component}-{self.label}.gguf"

    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        skeleton = self.loaded_skeleton(folder, written)
        tensors = read_file(FolderRepo(folder), plan.shards[0].file).tensors
        planned = {weight.key: kind_of(weight) for weight in plan.weights}
        widened = []
        for key, tensor in skeleton.tensors.items():
            if not (found := tensors.get(key)):
                raise failed(f"{key} is missing")
            if found.kind not in (planned[key], "F32") or (
                found.quantized and skeleton.reason_to_keep(key)
            ):
                raise failed(f"{key} is stored as {found.kind}, which does not suit it")
            expect(key, TensorInfo(found.shape, "F32"), TensorInfo(tuple(tensor.shape), "F32"))
            widened += [key] * (found.kind != planned[key])
        return widened_note(widened, "in fp32, for values too large or too small for fp16")

    def loading_lines(self, on_hub: bool, folder: str = "") -> Loading:
        file = f"{folder}/{self.file}".lstrip("/")
        lines = [
            f"{self.source.skeleton.loader}.from_single_file(",
            f'    hf_hub_download(repo, "{file}"),' if on_hub else f'    f"{{repo}}/{file}",',
            "    config=repo,",
            *[f'    subfolder="{folder}",'] * bool(folder),
            "    quantization_config=GGUFQuantizationConfig(compute_dtype=dtype),",
            "    dtype=dtype,",
            ")",
        ]
        imports = ["from huggingface_hub import hf_hub_download"] * on_hub
        return ["GGUFQuantizationConfig"], imports, "\n".join(lines)
