"""What a solver needs to know of a layer's inputs, gathered batch by batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitkiln.numerics.matmul import (
    add_lower_product,
    add_product,
    avoids_blas,
    bf16_autocast,
    linear,
)


@dataclass
class Statistics:
    """X is the layer's input in the model quantized so far, one token to a row."""

    gram: Tensor
    """XᵀX. Only the lower triangle is summed; `hessian` completes it."""
    cross: Tensor | None = None
    """(Y - X)ᵀX, where Y is the same input in the original model."""
    output_cross: Tensor | None = None
    """DᵀX, where D is the original's output minus this one's."""
    tokens: int = 0
    bf16: bool = False
    """Whether the two cross products may be computed in bf16."""

    @classmethod
    def empty(cls, like: Tensor, width: int, bf16: bool = False) -> "Statistics":
        return cls(like.new_zeros(width, width), bf16=bf16)

    def add_inputs(self, inputs: Tensor, originals: Tensor) -> None:
        self.cross = self._add(inputs, originals - inputs, self.cross)

    def add_outputs(self, inputs: Tensor, residual: Tensor) -> None:
        self.output_cross = self._add(inputs, residual, self.output_cross)

    def add_gram(self, inputs: Tensor) -> None:
        """The Gram matrix is inverted later, so it alone needs all of fp32."""
        self.tokens += len(inputs)
        # oneDNN would copy each slice of columns, but reads slices of rows in place.
        rows = inputs.T.contiguous() if avoids_blas(inputs) else inputs.T
        add_lower_product(self.gram, rows, _tile(self.gram))

    def hessian(self) -> Tensor:
        """Completes the sum in place, so nothing may be added afterwards."""
        tile = _tile(self.gram)
        for start in range(tile, len(self.gram), tile):
            self.gram[:start, start : start + tile] = self.gram[start : start + tile, :start].T
        return self.gram

    def correction(self, weight: Tensor) -> Tensor:
        """DᵀX for this weight, as [outputs, inputs]."""
        if self.cross is not None:
            return linear(weight, self.cross.T)
        return torch.zeros_like(weight) if self.output_cross is None else self.output_cross

    def _add(self, inputs: Tensor, difference: Tensor, total: Tensor | None) -> Tensor:
        self.add_gram(inputs)
        if total is None:
            total = inputs.new_zeros(difference.shape[1], inputs.shape[1])
        if not self.bf16:
            return add_product(total, difference.T, inputs)
        with bf16_autocast(inputs.device, True):
            return total.add_(difference.T @ inputs)


def _tile(gram: Tensor) -> int:
    """Rows for one product. Fewer waste less above the diagonal, but are slower to multiply."""
    return (256 if len(gram) < 4096 else 512) if gram.device.type == "cpu" else 2048
