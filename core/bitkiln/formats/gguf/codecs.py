"""Rounding to ggml's blocks of 32 weights, operation for operation as its reference does."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitkiln.formats.gguf import kernels
from bitkiln.numerics import rounding
from bitkiln.numerics.jit import in_slices

_BLOCKS_AT_ONCE = 1 << 15
# Adding the float below one half and then truncating rounds halves away from zero, exactly.
_ALMOST_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


@dataclass(frozen=True)
class BlockType:
    """An fp16 scale, with `shifted` an fp16 minimum too, and then the codes."""

    bits: int
    shifted: bool = False
    size: int = 32

    @property
    def nbytes(self) -> int:
        return 2 + 2 * self.shifted + self.size * self.bits // 8

    @property
    def steps(self) -> int:
        """The scale is a block's peak, or its range, divided by this."""
        if self.bits == 8:
            return 127
        return (1 << self.bits) - 1 if self.shifted else -(1 << self.bits - 1)

    def encode(self, values: Tensor) -> Tensor:
        """The bytes of each block of finite `values`, one block to a row."""
        blocks = values.reshape(-1, self.size)
        out = blocks.new_empty((len(blocks), self.nbytes), dtype=torch.uint8)
        if rounding.fused(blocks):
            in_slices(len(out), _BLOCKS_AT_ONCE, lambda rows: self._fused(blocks[rows], out[rows]))
        else:
            self._plain(blocks.float(), out)
        return out

    def _fused(self, blocks: Tensor, out: Tensor) -> None:
        narrow = blocks.dtype == torch.bfloat16
        raw = blocks.view(torch.uint16) if narrow else blocks.float().view(torch.uint32)
        weights = (raw.contiguous().numpy(), 16 * narrow)
        low, high, peak = blocks.new_empty((3, len(blocks)), dtype=torch.float32)
        kernels.bounds(*weights, low.numpy(), high.numpy())
        if not self.shifted:
            kernels.signed_peaks(*weights, low.numpy(), high.numpy(), peak.numpy())
        low, factors = self._store_scales(low, high, peak, out)
        codes = out.new_empty(blocks.shape)
        limits = np.float32(self._offset), np.float32((1 << self.bits) - 1)
        kernels.codes(*weights, low.numpy(), factors.numpy(), *limits, codes.numpy())
        if self.bits == 8:
            out.view(torch.int16)[:, 1:] = codes.view(torch.int16)
        else:
            words = codes.view(torch.uint64).numpy()
            kernels.pack(words, self.bits == 5, out.view(torch.uint16).numpy())

    def _plain(self, blocks: Tensor, out: Tensor) -> None:
        peak = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))[:, 0]
        low, factors = self._store_scales(blocks.amin(1), blocks.amax(1), peak, out)
        scaled = (blocks - low[:, None]) * factors[:, None]
        scaled += scaled.sign() * -self._offset if self._offset < 0 else self._offset
        scaled.masked_fill_(factors.isinf()[:, None], 0).clamp_(max=(1 << self.bits) - 1)
        codes = scaled.to(torch.int8).view(torch.uint8)
        if self.bits == 8:
            out[:, 2:] = codes
            return
        out[:, -16:] = codes[:, :16] & 15 | codes[:, 16:] << 4
        if self.bits == 5:
            places = codes.new_tensor(range(8))
            out[:, -20:-16] = ((codes >> 4).view(-1, 4, 8) << places).sum(2, dtype=torch.uint8)

    @property
    def _offset(self) -> float:
        if self.bits == 8:
            return -_ALMOST_HALF
        return 0.5 if self.shifted else 0.5 - self.steps

    def _store_scales(
        self, low: Tensor, high: Tensor, peak: Tensor, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Gives what to take from each block, and what to multiply it by then."""
        extent = high - low if self.shifted else peak.abs() if self.bits == 8 else peak
        # Given a plain number, a GPU multiplies by its reciprocal, which changes the last bit.
        scales = extent / extent.new_tensor(self.steps)
        out.view(torch.float16)[:, 0] = scales.half()
        if self.shifted:
            out.view(torch.float16)[:, 1] = low.half()
        factors = scales.reciprocal().masked_fill_(scales == 0, 0)
        return low if self.shifted else torch.zeros_like(low), factors
