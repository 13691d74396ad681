"""Gradients with one block in memory: from the head down, each step on a block's saved input."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bitkiln.compat.torch import tree_map_only
from bitkiln.model.walk.replay import BatchState, Replay

Gradients = list[Tensor | None]
"""A gradient for each tensor of a state, in order."""
Probe = Callable[[Any], tuple[Tensor, Tensor]]
"""From the model's output to one of its tensors, and the gradient to start with there."""


class Backward(Replay):
    """A step gives its state's gradients, and adds to the `grad` of the given parameters."""

    def through_head(
        self, state: BatchState, probe: Probe, parameters: Sequence[nn.Parameter]
    ) -> Gradients:
        """For a state that has passed every block."""
        return self._back(state, lambda given: [probe(self.output(given))], parameters)

    def through_block(
        self, state: BatchState, above: Gradients, parameters: Sequence[nn.Parameter]
    ) -> Gradients:
        """For the loaded block's input. `above` are the gradients of the state after it."""

        def run(given: BatchState) -> Sequence[tuple[Tensor, Tensor | None]]:
            return list(zip(self.step(given).tensors(), above, strict=True))

        return self._back(state, run, parameters)

    def _back(
        self,
        state: BatchState,
        run: Callable[[BatchState], Sequence[tuple[Tensor, Tensor | None]]],
        parameters: Sequence[nn.Parameter],
    ) -> Gradients:
        leaves: list[Tensor] = []

        def tracked(tensor: Tensor) -> Tensor:
            leaves.append(tensor.detach().requires_grad_(tensor.is_floating_point()))
            # A model may change it in place, which a leaf does not allow.
            return leaves[-1].clone()

        try:
            self._tracking = True
            with torch.enable_grad():
                for parameter in parameters:
                    parameter.requires_grad_(True)
                outputs, shared = tree_map_only(Tensor, tracked, [state.outputs, state.shared])
                ends = run(replace(state, outputs=outputs, shared=shared))
                if live := [pair for pair in ends if pair[0].requires_grad and pair[1] is not None]:
                    tensors, gradients = zip(*live, strict=True)
                    torch.autograd.backward(tensors, gradients)
        finally:
            self._tracking = False
            for parameter in parameters:
                parameter.requires_grad_(False)
        return [leaf.grad for leaf in leaves]
