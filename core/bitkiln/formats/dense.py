"""The type `none`: every tensor in a plain dtype."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from bitkiln.formats.base import expect
from bitkiln.formats.diffusion.base import Diffusers
from bitkiln.formats.diffusion.gguf import DiffusersGguf
from bitkiln.formats.hf_checkpoint import HfCheckpoint
from bitkiln.formats.reading.source import Component
from bitkiln.formats.shards import Shards
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.diffusers import STEM


class Dense(HfCheckpoint):
    """It has no codec, so every weight is kept."""


class DiffusersDense(Diffusers, Shards[Component]):
    stem = STEM

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        return [f"{problem}."] if (problem := DiffusersGguf.obstacle(self.source)) else []

    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        dtypes = {weight.key: weight.dtype for weight in plan.weights}
        for key, tensor in self.loaded_skeleton(folder, written).tensors.items():
            expect(key, written[key], TensorInfo(tuple(tensor.shape), dtypes[key]))
        return []
