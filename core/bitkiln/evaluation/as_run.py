"""An output as its runtime computes it, where that is not the model that its file restores to."""

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from bitkiln.formats.reading.source import Model
from bitkiln.model.names import Names
from bitkiln.model.skeleton import within
from bitkiln.records import tasks
from bitkiln.records.tensors import Span
from bitkiln.records.types import GGUF
from bitkiln.storage.tensors.source import TensorSource


class _Gathered(TensorSource):
    """Each key names a source, and the tensor's key there."""

    def __init__(self, origins: Mapping[str, tuple[TensorSource, str]]) -> None:
        self._origins = origins
        self.infos = {key: source.infos[own] for key, (source, own) in origins.items()}

    def read(self, key: str) -> Tensor:
        source, own = self._origins[key]
        return source.read(own)

    def spans(self, key: str) -> list[Span]:
        source, own = self._origins[key]
        return source.spans(own)


class _OneSegment(_Gathered):
    def read(self, key: str) -> Tensor:
        values = super().read(key)
        return values[:1].expand_as(values).clone() if "token_type_embeddings" in key else values


def with_tower(original: Model, output: Model) -> Model:
    """A text model that has the original's tower, dense, in a file or under names of its own."""
    if output.kind == original.kind:
        return output
    text = original.skeleton.language_model
    origins = {
        key: (original.tensors, key)
        for key, path in original.names.paths.items()
        if not within(path, text) and path not in output.skeleton.tensors
    }
    origins |= {re.sub(r"^model\b", text, key): (output.tensors, key) for key in output.names.paths}
    tensors = _Gathered(origins)
    names = Names(original.skeleton, tensors.infos)
    return replace(original, checkpoint=output.checkpoint, tensors=tensors, names=names)


def as_ranked(output: Model) -> Model:
    """llama.cpp gives a query and its document the same token type."""
    if output.checkpoint.format != GGUF or output.task is not tasks.RANKING:
        return output
    same = {key: (output.tensors, key) for key in output.tensors.infos}
    return replace(output, tensors=_OneSegment(same))
