"""Mixtures of experts, whose matrices transformers fuses into one parameter per layer."""

from typing import Any

from torch import Tensor, nn

from bitkiln.model.skeleton import Skeleton
from bitkiln.numerics.matmul import linear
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
            f"it does not write them. It handles {', '.join(TESTED)}; --type none works for any."
        )


def holds_experts(path: str, tensor: Tensor) -> bool:
    """Whether a skeleton's parameter is a stack of experts' matrices."""
    return tensor.ndim == 3 and ("expert" in path or "moe" in path.lower())


def matrix_of(experts: nn.Module, number: int, projection: str) -> Tensor:
    """A view of one expert's matrix inside the fused parameters of a tested layout."""
    fused: Any = experts
    if projection in DOWN:
        down: Tensor = fused.down_proj.data[number]
        return down
    halves: tuple[Tensor, ...] = fused.gate_up_proj.data[number].chunk(2)
    return halves[projection in UP]


def activate(experts: nn.Module, number: int, inputs: Tensor) -> Tensor:
    """The input of an expert's down projection."""
    fused: Any = experts
    gate, up = linear(inputs, fused.gate_up_proj[number]).chunk(2, dim=-1)
    activated: Tensor = fused.act_fn(gate) * up
    return activated


def stack_is_transposed(skeleton: Skeleton, path: str) -> bool:
    """Whether the model holds this stack as [experts, inputs, outputs]."""
    return bool(getattr(skeleton.module.get_submodule(path.rpartition(".")[0]), "is_transposed", 0))
