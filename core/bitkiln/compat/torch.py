"""Private names of torch."""

from typing import Any

import torch

from bitkiln.compat.moved import private_names

with private_names("torch"):
    from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["import_compiler", "onednn_linear", "parameter_slots", "tree_leaves", "tree_map_only"]


@private_names("torch")
def parameter_slots(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict of parameters. Changing it changes the module."""
    return module._parameters


@private_names("torch")
def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product


@private_names("torch")
def import_compiler() -> None:
    import torch._inductor.compile_fx  # noqa: F401
