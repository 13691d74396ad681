"""One weight, from the source's values to the tensors that the output holds."""

import threading

import torch
from torch import Tensor

from bitkiln.formats.base import Format, stored_key
from bitkiln.numerics.dtypes import checked_cast
from bitkiln.numerics.grid import Grid, Rounded
from bitkiln.records.plan import Weight
from bitkiln.workspace import Workspace


class Encoder:
    def __init__(self, space: Workspace, format: Format, device: torch.device) -> None:
        self._tensors = space.source.tensors
        self._format = format
        self._device = device
        self._bundles: dict[str, list[Weight]] = {}
        for weight in space.plan.quantized:
            self._bundles.setdefault(weight.bundle, []).append(weight)
        self._peaks: dict[str, float] = {}
        self._finding_peak = threading.Lock()

    def read(self, weight: Weight) -> Tensor:
        """As [outputs, inputs], in the output's dtype, on the device."""
        values = self._tensors.read(weight.key).to(self._device)
        values = checked_cast(values, weight.dtype, weight.key)
        return values.T.contiguous() if weight.transposed else values

    def grid(self, weight: Weight, values: Tensor) -> Grid:
        return self._format.grid(weight, values, lambda: self._peak(weight.bundle))

    def pack(self, weight: Weight, rounded: Rounded) -> dict[str, Tensor]:
        packed = self._format.pack(weight, rounded)
        return {stored_key(weight.key, name): packed[name].cpu() for name in sorted(packed)}

    def _peak(self, bundle: str) -> float:
        with self._finding_peak:
            if bundle not in self._peaks:
                peaks = (self.read(weight).abs().max().item() for weight in self._bundles[bundle])
                self._peaks[bundle] = max(peaks)
            return self._peaks[bundle]
