"""Tensors in the shapes that mlx-lm has them in."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from bitkiln.formats.base import joined
from bitkiln.formats.mlx.families import CONVOLUTION, PLUS_ONE, PROJECTIONS
from bitkiln.records.plan import Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.source import Chunked, TensorSource

GATE_UP = "gate_up_proj"


def unfused(weight: Weight, name: str, tensor: Chunked, alternates: bool) -> dict[str, Chunked]:
    """With gate and up apart, if they are fused. A stack becomes [experts, outputs, ...]."""
    info, stack = tensor.info, weight.shape[:1] * (len(weight.shape) == 3)
    turned = weight.transposed and info.shape == weight.shape and name.endswith(".weight")
    names = [name.replace(GATE_UP, half) for half in PROJECTIONS[:2]] if GATE_UP in name else [name]
    width: tuple[int, ...] = (info.shape[-2 if turned else -1],)
    if name.endswith(".bias"):
        stack, width = weight.shape[:-1], ()
    whole = TensorInfo((*stack, *width), info.dtype)
    half = replace(whole, shape=(*stack, info.numel // whole.numel // len(names), *width))
    if len(names) == 1 and not turned:
        return {name: Chunked(half, tensor.chunks)}

    @cache
    def rows() -> Tensor:
        values = joined(tensor).view(info.shape)
        return (values.mT if turned else values).reshape(*(stack or (1,)), -1, *width)

    def chunks(side: int) -> Iterator[Tensor]:
        for matrix in rows():
            yield matrix[side :: len(names)] if alternates else matrix.chunk(len(names))[side]

    return {name: Chunked(half, chunks(side)) for side, name in enumerate(names)}


def mxfp4_tensors(stored: TensorSource, codes: str, scales: str) -> dict[str, Chunked]:
    """By suffix. MLX has the published bytes, and reads the codes as words."""
    experts, outputs, blocks = stored.infos[scales].shape
    words = (chunk.view(torch.uint32) for chunk in stored.chunks(codes))
    return {
        "weight": Chunked(TensorInfo((experts * outputs, 4 * blocks), "U32"), words),
        "scales": Chunked(TensorInfo((experts * outputs, blocks), "U8"), stored.chunks(scales)),
    }


def converted(name: str, tensor: Chunked) -> Chunked:
    """To MLX's layout. mlx-lm infers from the convolutions whether norms are stored plus one."""
    info, chunks = tensor.info, tensor.chunks
    if name.endswith(CONVOLUTION):
        return Chunked(TensorInfo((info.shape[0], info.shape[2], 1), info.dtype), chunks)
    return Chunked(info, (chunk + 1 for chunk in chunks)) if name.endswith(PLUS_ONE) else tensor


def channels_last(tensor: Chunked) -> Chunked:
    """A tower's convolution, in MLX's layout. Any other tensor stays as it is."""
    shape = tensor.info.shape

    def chunks() -> Iterator[Tensor]:
        yield joined(tensor).view(shape).movedim(1, -1).flatten()

    if len(shape) < 4:
        return tensor
    return Chunked(TensorInfo((shape[0], *shape[2:], shape[1]), tensor.info.dtype), chunks())
