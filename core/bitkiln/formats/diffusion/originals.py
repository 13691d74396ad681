"""A denoiser that is stored under its maker's keys, read under diffusers'."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from bitkiln.model.diffusion import DiffusionSkeleton
from bitkiln.model.original_keys import Place, original_shapes, places_of
from bitkiln.records.tensors import Span
from bitkiln.storage.tensors.source import TensorSource


def as_in_diffusers(tensors: TensorSource, skeleton: DiffusionSkeleton) -> TensorSource:
    """Unchanged if they have diffusers' keys, or fit neither kind."""
    if skeleton.tensors.keys() <= tensors.infos.keys() or not (places := places_of(skeleton)):
        return tensors
    found = {name: info.shape for name, info in tensors.infos.items()}
    fits = original_shapes(places, skeleton.tensors).items() <= found.items()
    return _Converted(tensors, places, skeleton) if fits else tensors


class _Converted(TensorSource):
    def __init__(
        self, base: TensorSource, places: Mapping[str, Place], skeleton: DiffusionSkeleton
    ) -> None:
        self._base, self._places = base, places
        self.infos = {
            key: replace(base.infos[place.name], shape=tuple(skeleton.tensors[key].shape))
            for key, place in places.items()
        }

    def read(self, key: str) -> Tensor:
        place, count = self._places[key], self.infos[key].shape[0]
        rows = self._base.read(place.name)[place.row : place.row + count]
        return rows.roll(count // 2, 0) if place.swapped else rows.clone()

    def spans(self, key: str) -> list[Span]:
        return self._base.spans(self._places[key].name)
