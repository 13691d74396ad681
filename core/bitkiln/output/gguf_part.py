"""Writing the weights of a part as one GGUF file, a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bitkiln.formats.gguf import write as gguf
from bitkiln.numerics.dtypes import require_finite
from bitkiln.numerics.sparsity import SparsityTally
from bitkiln.records.plan import Part, Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.gguf.read import read_file
from bitkiln.storage.tensors.gguf.write import write_gguf
from bitkiln.workspace import Workspace

# Blocks never cross rows, so any cut at a multiple of their size falls between two of them.
CHUNK = 1 << 23


class _OutOfRange(Exception):
    """The values of a tensor do not fit its planned type."""


class GgufPart:
    def __init__(self, space: Workspace, device: torch.device) -> None:
        self._space = space
        self._device = device
        self._format = gguf.Gguf.of(space.plan.recipe.type)

    def write(self, part: Part, sparsity: SparsityTally) -> Iterator[Weight]:
        """Gives each weight when it is written."""
        space = self._space
        weights = [space.weights[key] for key in part.keys]
        shapes = {weight.key: weight.shape for weight in weights}
        path = space.output / part.file
        with write_gguf(path, space.plan.architecture, self._format.kind, shapes) as file:
            for weight in weights:
                for kind in (self._format.kind_of(weight), gguf.WIDE):
                    tally = SparsityTally()
                    try:
                        file.add(weight.key, kind, self._encoded(weight, kind, tally))
                    except _OutOfRange:
                        continue
                    sparsity.merge(tally)
                    break
                yield weight

    def read_back(self, part: Part) -> dict[str, TensorInfo]:
        return dict(read_file(FolderRepo(self._space.output), part.file).infos)

    def _encoded(self, weight: Weight, kind: str, tally: SparsityTally) -> Iterator[Tensor]:
        peak = 0.0
        for read in self._space.source.tensors.chunks(weight.key):
            for chunk in read.split(CHUNK):
                values = chunk.to(self._device)
                bounds = require_finite(torch.stack(torch.aminmax(values)), weight.key)
                peak = max(peak, bounds.abs().max().item())
                if weight.group:
                    tally.add_if_sparse(values.view(-1, weight.group))
                yield gguf.encode(values, kind)
        if not gguf.holds(kind, peak):
            raise _OutOfRange
