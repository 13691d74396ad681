"""Mixtures of experts, whose matrices transformers fuses into one parameter per layer."""

from typing import Any

from torch import Tensor, nn

from bitkiln.model.skeleton import Skeleton
from bitkiln.numerics.matmul import linear
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError

# Each of these is quantized, reloaded by transformers and calibrated in the tests.
TESTED = ("deepseek_v3", "glm4_moe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")

GATE = ("gate_proj", "w1")
UP = ("up_proj", "w3")
DOWN = ("down_proj", "w2")


def require_tested_experts(skeleton: Skeleton) -> None:
    if skeleton.model_type not in TESTED:
        raise BitkilnError(
            f"bitkiln has not tested that quantized {skeleton.model_type} experts load again, so "
            f"it does not write them. It handles {', '.join(TESTED)}; ",
            Option("type", "none"),
            " works for any.",
        )


def holds_experts(path: str, tensor: Tensor) -> bool:
    """Whether a skeleton's parameter is a stack of experts' matrices."""
    return tensor.ndim == 3 and ("expert" in path or "moe" in path.lower())


def matrix_of(experts: nn.Module, number: int, projection: str) -> Tensor:
    """A view [outputs, inputs] of one expert's gate, up, down or fused gate and up matrix."""
    matrix: Tensor = getattr(experts, "down_proj" if projection in DOWN else "gate_up_proj").data[
        number
    ]
    matrix = matrix.T if getattr(experts, "is_transposed", False) else matrix
    return matrix.chunk(2)[projection in UP] if projection in GATE + UP else matrix


def activate(experts: nn.Module, number: int, inputs: Tensor) -> Tensor:
    """The input of an expert's down projection."""
    fused: Any = experts
    bias = fused.gate_up_proj_bias[number] if getattr(experts, "has_bias", False) else None
    activated: Tensor = fused._apply_gate(linear(inputs, matrix_of(experts, number, ""), bias))
    return activated


def stack_is_transposed(skeleton: Skeleton, path: str) -> bool:
    """Whether the model holds this stack as [experts, inputs, outputs]."""
    return bool(getattr(skeleton.module.get_submodule(path.rpartition(".")[0]), "is_transposed", 0))
