"""A weight's rows and values in the order in which the file holds them."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bitkiln.formats.base import joined
from bitkiln.formats.gguf.codecs import pack_field
from bitkiln.formats.gguf.llama_cpp.families.base import Shape, Target
from bitkiln.records.plan import Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.source import Chunked, TensorSource


def outputs_first(weight: Weight) -> Shape:
    shape = weight.shape
    return (*shape[:-2], shape[-1], shape[-2]) if weight.transposed else shape


def arranged(weight: Weight, tensor: Chunked, targets: list[Target]) -> dict[str, Chunked]:
    """Packed rows are already transposed and in their columns' order. Dense ones are not."""
    packed, first = tensor.info.dtype == "U8", targets[0]
    turned = not packed and (weight.transposed or first.columns is not None)
    untouched = len(targets) == 1 and first.rows is None and not (turned or first.store)
    held: list[Tensor] = []

    def chunks(target: Target) -> Iterator[Tensor]:
        if not held:
            values = joined(tensor)
            if packed:
                held.append(values.view(*outputs_first(weight)[:-1], -1))
            else:
                values = values.view(weight.shape)
                values = values.mT if weight.transposed else values
                held.append(values if first.columns is None else values[..., first.columns])
        values = held[0] if target.rows is None else held[0].index_select(target.axis, target.rows)
        yield target.store(values) if target.store else values

    def info(target: Target) -> TensorInfo:
        shape = (*target.shape[:-1], tensor.info.shape[-1]) if packed else target.shape
        return TensorInfo(shape, tensor.info.dtype)

    return {t.name: Chunked(info(t), tensor.chunks if untouched else chunks(t)) for t in targets}


def lazily(shape: Shape, read: Callable[[], Tensor]) -> Chunked:
    def chunks() -> Iterator[Tensor]:
        yield read().float()

    return Chunked(TensorInfo(shape, "F32"), chunks())


def mxfp4_blocks(stored: TensorSource, codes: str, scales: str) -> Chunked:
    """A stack of MXFP4 experts in ggml's layout, which has the same numbers in another order."""
    experts, outputs, blocks = stored.infos[scales].shape

    def chunks() -> Iterator[Tensor]:
        for pairs, exponents in zip(stored.read(codes), stored.read(scales), strict=True):
            nibbles = torch.stack([pairs & 15, pairs >> 4], -1).view(-1, 32)
            yield torch.cat([exponents.view(-1, 1), pack_field(nibbles, 0, 4, 16)], 1)

    return Chunked(TensorInfo((experts * outputs, 17 * blocks), "U8"), chunks())
