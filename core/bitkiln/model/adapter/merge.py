"""The base's tensors with an adapter added, one tensor at a time and in fp32."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

import torch

from bitkiln.model.adapter.keys import BIAS, MAGNITUDE, TOKENS, A, B
from bitkiln.model.adapter.layout import Edit
from bitkiln.numerics.dtypes import TORCH_DTYPES, require_finite
from bitkiln.records.tensors import FLOATS, Span, TensorInfo
from bitkiln.storage.tensors.source import TensorSource


class Merged(TensorSource):
    """`kept` is the base's tensors that the merged model still has."""

    def __init__(
        self,
        base: TensorSource,
        kept: Mapping[str, TensorInfo],
        adapter: TensorSource,
        edits: Mapping[str, Edit],
    ) -> None:
        self._base, self._adapter, self._edits = base, adapter, edits
        self.infos = {**kept, **{key: edit.info for key, edit in edits.items()}}
        # All experts of a layer read slices of the same few tensors.
        self._fused = lru_cache(maxsize=4)(self._load)

    def read(self, key: str) -> torch.Tensor:
        if (edit := self._edits.get(key)) is None:
            return self._base.read(key)
        for twins in edit.twins:
            twins.check(self._adapter)
        return self._apply(self._start(edit), edit)

    def has_factors(self, key: str) -> bool:
        return key in self._edits and A in self._edits[key].change.keys

    def before_and_after(
        self, key: str, pick: Callable[[torch.Tensor], torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """What `pick` copies out of the tensor, without the adapter's factors and with them."""
        weight = self._start(self._edits[key])
        return pick(weight), pick(self._apply(weight, self._edits[key]))

    def _apply(self, weight: torch.Tensor, edit: Edit) -> torch.Tensor:
        keys = edit.change.keys
        if A in keys:
            self._add_factors(weight, edit)
        if MAGNITUDE in keys:
            _set_lengths(weight, self._load(keys[MAGNITUDE]), edit.change.transposed)
        if BIAS in keys:
            weight.add_(self._load(keys[BIAS]), alpha=edit.change.scale)
        if TOKENS in keys:
            weight[edit.change.tokens] = self._load(keys[TOKENS])
        return weight

    def spans(self, key: str) -> list[Span]:
        start = self._edits[key].start if key in self._edits else key
        return self._base.spans(start) if start else []

    def chunks(self, key: str) -> Iterator[torch.Tensor]:
        return super().chunks(key) if key in self._edits else self._base.chunks(key)

    def is_edited(self, key: str) -> bool:
        return key in self._edits

    def sample(self, key: str) -> bytes | None:
        return None if key in self._edits else self._base.sample(key)

    def _load(self, key: str) -> torch.Tensor:
        tensor = self._adapter.read(key).float()
        if tensor.numel():
            require_finite(torch.stack(torch.aminmax(tensor)), f"The adapter's {key}")
        return tensor

    def _start(self, edit: Edit) -> torch.Tensor:
        whole, cut = edit.change.whole, edit.cut
        if whole and edit.info.dtype not in FLOATS:
            return self._adapter.read(whole).to(TORCH_DTYPES[edit.info.dtype])
        if whole:
            return self._fused(whole)[cut.expert, cut.rows].clone() if cut else self._load(whole)
        assert edit.start
        return _resized(self._base.read(edit.start), edit.info.shape).float().contiguous()

    def _add_factors(self, weight: torch.Tensor, edit: Edit) -> None:
        change, cut = edit.change, edit.cut
        load = self._fused if cut else self._load
        down, up = load(change.keys[A]), load(change.keys[B])
        if cut or weight.ndim > down.ndim:
            # lora_A lists one expert after another, while lora_B interleaves them.
            down = down.unflatten(0, (-1, change.rank))
            up = up.unflatten(1, (change.rank, -1)).permute(2, 0, 1)
        else:
            down, up = down.flatten(1)[None], up.flatten(1)[None]
        left, right = (down.mT, up.mT) if change.transposed else (up, down)
        if cut:
            left, right = left[None, cut.expert, cut.rows], right[None, cut.expert]
        # In place, so that the product never takes a second tensor of the weight's size.
        weight.view(len(left), left.shape[1], -1).baddbmm_(left, right, alpha=change.scale)


def _set_lengths(weight: torch.Tensor, lengths: torch.Tensor, transposed: bool) -> None:
    """DoRA: scale each output's weights to their trained magnitude."""
    outputs = weight.t() if transposed else weight.flatten(1)
    outputs.mul_(lengths.view(-1, 1) / torch.linalg.vector_norm(outputs, dim=1, keepdim=True))


def _resized(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if tensor.shape == shape:
        return tensor
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=True)
    return torch.nn.functional.pad(tensor, [n for old, new in sizes for n in (0, new - old)])
