"""Writing FP8 with one scale for each block of 128 x 128 weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bitkiln.compat.transformers import is_skipped
from bitkiln.formats import vllm
from bitkiln.formats.base import Codec
from bitkiln.formats.compressed_tensors.codecs import Fp8Grid
from bitkiln.formats.hf_checkpoint import Quantization
from bitkiln.formats.vllm.served import Served
from bitkiln.model.skeleton import Skeleton
from bitkiln.numerics.grid import Grid, Rounded, Scales
from bitkiln.records.plan import Weight
from bitkiln.records.tensors import TensorInfo
from bitkiln.records.types import FP8

_SIDE = 128


class _BlockGrid(Fp8Grid):
    def store(self, scales: Tensor, offsets: Tensor | None = None) -> Scales:
        blocks = scales.unflatten(0, (-1, _SIDE)).amax(1).clamp(min=1e-30)
        return Scales(blocks.repeat_interleave(_SIDE, 0), {"weight_scale_inv": blocks})


class _Block(Codec):
    name, group = "fp8_block", _SIDE * _SIDE

    def misfit(self, rows: int, columns: int) -> str | None:
        # Without a GPU, transformers takes the block size from the scales' shape.
        ragged = rows % _SIDE or columns % _SIDE
        return f"{rows} x {columns}, which blocks of {_SIDE} do not tile" if ragged else None

    def shapes(self, rows: int, columns: int) -> dict[str, TensorInfo]:
        return {
            "weight": TensorInfo((rows, columns), "F8_E4M3"),
            "weight_scale_inv": TensorInfo((rows // _SIDE, columns // _SIDE), "F32"),
        }

    def grid(self, values: Tensor, peak: Callable[[], float]) -> Grid:
        return _BlockGrid(_SIDE, values.dtype)

    def pack(self, rounded: Rounded) -> dict[str, Tensor]:
        return {"weight": rounded.codes.view(torch.float8_e4m3fn), **rounded.scales.stored}


class Fp8Block(Served):
    method = FP8

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        return [_Block()]

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        assigned = vllm.keep_fused_whole(super().assign(weights))
        self.check_layers(assigned)
        return assigned

    def quantization_config(self, weights: Sequence[Weight]) -> dict[str, Any]:
        return {
            "quant_method": self.method,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [_SIDE, _SIDE],
            "modules_to_not_convert": vllm.skip_list(weights, self.source.skeleton),
        }

    def loaded_codec(
        self, quantization: Quantization, skeleton: Skeleton, module: str, weight: Weight | None
    ) -> Codec | None:
        skipped = is_skipped(module, quantization["modules_to_not_convert"])
        return None if skipped else _Block()
