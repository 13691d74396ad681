"""Mixtures of experts, whose matrices transformers fuses into one parameter per layer."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from bitkiln.compat.transformers import gate
from bitkiln.model.skeleton import Skeleton
from bitkiln.numerics.matmul import linear

GATE = ("gate_proj", "w1")
UP = ("up_proj", "w3")
DOWN = ("down_proj", "w2")
GATE_UP = "gate_up_proj"


def holds_experts(path: str, tensor: Tensor) -> bool:
    """Whether a skeleton's parameter is a stack of experts' matrices."""
    return tensor.ndim == 3 and ("expert" in path or "moe" in path.lower())


def has_experts(skeleton: Skeleton) -> bool:
    return any(holds_experts(*named) for named in skeleton.tensors.items())


def stack_name(experts: nn.Module, projection: str) -> str:
    """The parameter that holds this projection. Experts without a gate have only `up_proj`."""
    if projection in DOWN:
        return DOWN[0]
    return GATE_UP if hasattr(experts, GATE_UP) else UP[0]


def projections(experts: nn.Module, stack: str) -> tuple[str, ...]:
    """One expert's matrices in that parameter; none if its layout is not known."""
    if stack == GATE_UP:
        return (GATE_UP,) if is_interleaved(experts) else (GATE[0], UP[0])
    return (stack,) if stack == stack_name(experts, stack) else ()


def is_interleaved(experts: nn.Module) -> bool:
    """Whether gate and up rows alternate, as in gpt-oss."""
    return not getattr(experts, "is_concatenated", True)


def is_transposed(experts: nn.Module) -> bool:
    """Whether the model holds its stacks as [experts, inputs, outputs]."""
    fused: Any = experts
    if hasattr(fused, "is_transposed") or not hasattr(fused, GATE_UP):
        return bool(getattr(fused, "is_transposed", False))
    _, inner, hidden = fused.down_proj.shape
    return tuple(fused.gate_up_proj.shape[1:]) == (hidden, 2 * inner)


def stack_is_transposed(skeleton: Skeleton, path: str) -> bool:
    return is_transposed(skeleton.module.get_submodule(path.rpartition(".")[0]))


def matrix_of(experts: nn.Module, number: int, projection: str) -> Tensor:
    """A view [outputs, inputs] of one expert's gate, up, down or fused gate and up matrix."""
    stack = stack_name(experts, projection)
    matrix: Tensor = getattr(experts, stack).data[number]
    matrix = matrix.T if is_transposed(experts) else matrix
    halved = stack == GATE_UP and projection in GATE + UP
    return matrix.chunk(2)[projection in UP] if halved else matrix


def activate(experts: nn.Module, number: int, inputs: Tensor) -> Tensor:
    """The input of an expert's down projection."""
    (layer,) = _layers(experts, stack_name(experts, ""), inputs.dtype, slice(number, number + 1))
    return _gated(experts, linear(inputs, *layer))


def has_plain_forward(module: nn.Module) -> bool:
    """Whether `forward` below is correct for this module, by transformers' own flags."""
    declared = hasattr(module, "has_gate") and hasattr(module, "is_transposed")
    return declared and not getattr(module, "has_post_expert_norm", False)


def forward(
    experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What the module computes, in a third of the operations."""
    inputs, routes, shares = hidden_states, top_k_index, top_k_weights
    order, output = routes.flatten().argsort(stable=True), torch.zeros_like(inputs)
    if torch.is_autocast_enabled(device := inputs.device.type):
        inputs = inputs.to(torch.get_autocast_dtype(device))
    firsts, lasts = (_layers(experts, s, inputs.dtype) for s in (stack_name(experts, ""), DOWN[0]))
    counts = routes.flatten().bincount(minlength=len(firsts)).tolist()
    shares = shares.take(order)[:, None].to(output.dtype)
    routed = (order // routes.shape[1]).split(counts), shares.split(counts)
    # A route past the last expert means no expert.
    for first, last, tokens, share in zip(firsts, lasts, *routed, strict=False):
        if len(tokens):
            added = linear(_gated(experts, linear(inputs[tokens], *first)), *last) * share
            output.index_add_(0, tokens, added)
    return output


def _layers(
    experts: nn.Module, stack: str, dtype: torch.dtype, chosen: slice = slice(None)
) -> list[tuple[Tensor, Tensor | None]]:
    """Each expert's matrix [outputs, inputs] and bias."""
    matrices, biases = (
        getattr(experts, stack)[chosen].to(dtype),
        getattr(experts, f"{stack}_bias", None),
    )
    matrices = matrices.mT if is_transposed(experts) else matrices
    return list(zip_longest(matrices, () if biases is None else biases[chosen].to(dtype)))


def _gated(experts: Any, inner: Tensor) -> Tensor:
    activated: Tensor = gate(experts, inner) if hasattr(experts, GATE_UP) else experts.act_fn(inner)
    return activated
