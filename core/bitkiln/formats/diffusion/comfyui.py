"""A denoiser as one GGUF file under its maker's keys, for ComfyUI-GGUF."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bitkiln.formats.base import Add, Peak, expect, joined, kept
from bitkiln.formats.diffusion.base import pipeline_of
from bitkiln.formats.diffusion.gguf import DiffusersGguf
from bitkiln.formats.gguf.llama_cpp.naming import model_name
from bitkiln.formats.gguf.write import kind_of
from bitkiln.formats.reading.source import Component, Source
from bitkiln.model.original_keys import ORIGINALS, Place, original_shapes, places_of
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.gguf.read import read_file
from bitkiln.storage.tensors.gguf.write import write_gguf
from bitkiln.storage.tensors.source import Chunked

_SMALL = 1024
LOADS_IN = "ComfyUI with the ComfyUI-GGUF nodes"


class ComfyGguf(DiffusersGguf):
    snippet_language = "text"

    @classmethod
    def of(cls, recipe: Recipe, source: Source) -> "ComfyGguf":
        if not isinstance(source, Component):
            raise BitkilnError(Option("original_keys"), " is for diffusion models. Leave it out.")
        if problem := (format := cls(recipe, source)).obstacle_in("comfyui"):
            raise BitkilnError(f"{problem}. ", Use("runtime", "diffusers"), ".")
        return format

    @cached_property
    def _places(self) -> dict[str, Place]:
        return places_of(self.source.skeleton) or {}

    @cached_property
    def _members(self) -> dict[str, list[str]]:
        """By each of diffusers' keys, all that share its tensor in the file."""
        by_name: dict[str, list[str]] = {}
        for key, place in self._places.items():
            by_name.setdefault(place.name, []).append(key)
        return {key: by_name[place.name] for key, place in self._places.items()}

    @property
    def architecture(self) -> str:
        return ORIGINALS[self.source.skeleton.architecture].architecture

    @property
    def loads_in(self) -> str:
        return LOADS_IN

    @cached_property
    def file(self) -> str:
        """ComfyUI keeps all models in one folder, so the name says whose it is."""
        pipeline = pipeline_of(self.source)
        name = model_name(pipeline.name or self.source.checkpoint.repo.model_name)
        return f"{name}-{pipeline.component}-{self.label}.gguf"

    @property
    def _spares_ends(self) -> bool:
        return True

    def _is_sensitive(self, weight: Weight) -> bool:
        return super()._is_sensitive(weight) and len(self._members[weight.key]) == 1

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        reasons = {w.key: w.reason for w in weights if w.action == "keep"}

        def placed(weight: Weight) -> Weight:
            if weight.action == "drop":
                return weight
            if weight.numel <= _SMALL or not weight.key.endswith("weight"):
                return replace(
                    kept(weight, weight.reason or "ComfyUI needs it in fp32"), dtype="F32"
                )
            dense = next((key for key in self._members[weight.key] if key in reasons), None)
            return kept(weight, reasons[dense]) if dense else weight

        return super().assign(list(map(placed, weights)))

    def revised(self, weight: Weight, peak: Peak) -> Weight:
        return super().revised(weight, lambda key: max(map(peak, self._members[key])))

    @contextmanager
    def writer(self, path: Path, weights: Sequence[Weight]) -> Iterator[Add]:
        shapes = original_shapes(self._places, self.source.skeleton.tensors)
        with write_gguf(path, self.architecture, self.label, shapes) as file:

            def add(weight: Weight, tensors: Mapping[str, Chunked]) -> None:
                place, (tensor,) = self._places[weight.key], tensors.values()
                chunks = joined(tensor).chunk(2)[::-1] if place.swapped else tensor.chunks
                file.add(place.name, kind_of(weight), chunks, place.row)

            yield add

    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        shapes = original_shapes(self._places, self.source.skeleton.tensors)
        found = read_file(FolderRepo(folder), self.file).tensors
        for name, shape in shapes.items():
            own = found.get(name)
            expect(name, TensorInfo(own.shape, "F32") if own else None, TensorInfo(shape, "F32"))
        return []

    def snippet(self, plan: Plan, location: str) -> str:
        return placing_lines([self.file])


def placing_lines(files: Sequence[str]) -> str:
    return "\n".join(
        [
            *(f"{file}  ->  ComfyUI/models/unet/" for file in files),
            'Load it with the node "Unet Loader (GGUF)", of https://github.com/city96/ComfyUI-GGUF.',
            "The model's usual text encoders go in ComfyUI/models/text_encoders/,",
            "and its usual VAE in ComfyUI/models/vae/.",
        ]
    )
