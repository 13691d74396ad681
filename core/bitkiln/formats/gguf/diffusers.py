"""A diffusion model as one GGUF file, under diffusers' own keys."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bitkiln.formats.base import Codec, Peak, expect, failed, kept
from bitkiln.formats.diffusers import Diffusers, pipeline_of
from bitkiln.formats.gguf import DIFFUSERS
from bitkiln.formats.gguf.codecs import CODECS, holds
from bitkiln.formats.gguf.write import GgufFile, kind_of, widened_note
from bitkiln.formats.reading.source import Component
from bitkiln.records.plan import Plan, Shard, Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.gguf.read import read_file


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
        if not CODECS[self.label].has_offsets:
            return []
        return [
            f"{self.recipe.type} has no exact zero, so the zeros of a pruned model become small "
            "values. These types keep them: q8_0, q5_0, q4_0."
        ]

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        return [CODECS[self.label]]

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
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
        name = f"{pipeline_of(self.source).component}-{self.label}.gguf"
        return (Shard(file=name, keys=tuple(weight.key for weight in groups[0])),)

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

    def loading_lines(self, plan: Plan, on_hub: bool) -> tuple[list[str], list[str], str]:
        file = plan.shards[0].file
        lines = [
            f"{plan.loader}.from_single_file(",
            f'    hf_hub_download(repo, "{file}"),' if on_hub else f'    f"{{repo}}/{file}",',
            "    config=repo,",
            "    quantization_config=GGUFQuantizationConfig(compute_dtype=dtype),",
            "    dtype=dtype,",
            ")",
        ]
        imports = ["from huggingface_hub import hf_hub_download"] * on_hub
        return ["GGUFQuantizationConfig"], imports, "\n".join(lines)
