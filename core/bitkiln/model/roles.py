"""The role of each layer of a transformers model."""

import re
from functools import cache

from torch import nn

from bitkiln.compat.transformers import fp32_patterns, is_skipped, method_sources
from bitkiln.model.skeleton import Skeleton, within
from bitkiln.records.plan import Role

_TOWER = re.compile(r"(^|\.)(vision|visual|image|audio|speech)\w*\.|projector|connector|merger")
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate", "wg")
_DIRECT_READ = re.compile(
    r"(?<!isinstance\()self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape|is_cuda|requires_grad))"
)
_FRAGILE = {
    r"\.(in_proj_(a|b|ba)|dt_proj|x_proj)$": "it sets a recurrence's decay, where errors add up",
    r"\.indexer\.(\w+\.)?(weights_proj|wk)$": "it chooses the tokens that attention sees",
    r"\.altup\.": "it mixes the residual streams",
}


class Roles:
    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        self._fp32 = fp32_patterns(skeleton.module)
        self._tied = {*skeleton.ties, *skeleton.ties.values()}
        self._modules: dict[str, nn.Module] = dict(
            skeleton.module.named_modules(remove_duplicate=False)
        )

    def is_router(self, module: str) -> bool:
        parts = module.split(".")
        return any(
            name in _ROUTER_NAMES
            and (name == "router" or ".".join([*parts[:depth], "experts"]) in self._modules)
            for depth, name in enumerate(parts)
        )

    def in_tower(self, module: str) -> bool:
        """Whether it belongs to the part of a multimodal model that reads images or sound."""
        skeleton = self._skeleton
        if skeleton.language_model:
            return not within(module, skeleton.language_model) and not self.is_head(module)
        return bool(skeleton.module.can_generate() and _TOWER.search(module))

    def is_head(self, module: str) -> bool:
        """Heads are the linear layers that a task adds around the base model."""
        model = self._skeleton.module
        if module not in self._skeleton.linears:
            return False
        if self._modules[module] is model.get_output_embeddings():
            return True
        outside = model.base_model is not model and not within(module, model.base_model_prefix)
        return outside and not self._in_stack(module) and not _TOWER.search(module)

    def of_other(self, module: str, rank: int) -> tuple[Role, str]:
        """The role of a tensor that is no linear layer's weight, and the reason to keep it."""
        if isinstance(self._modules.get(module), nn.Embedding):
            return "embedding", "embedding"
        if self.is_router(module):
            return "router", "router"
        return "other", "norm or bias" if rank < 2 else "not a linear layer"

    def of_linear(self, module: str) -> tuple[Role, str]:
        """The role of a linear layer, and the reason to keep it if there is one."""
        if self.is_head(module):
            return "head", "output head"
        if self.in_tower(module):
            return "tower", "vision or audio tower, or its projector"
        if self.is_router(module):
            return "router", "router"
        reason = self._special(module)
        return ("special", reason) if reason else ("linear", "")

    def _special(self, module: str) -> str | None:
        parent, _, name = module.rpartition(".")
        if not self._in_stack(module):
            return "linear layer outside the repeated blocks"
        if is_skipped(module, self._fp32):
            return "the model needs it in high precision"
        if f"{module}.weight" in self._tied:
            return "shares its weight with another layer"
        owner: type = type(self._modules[parent])
        if name in _read_directly(owner):
            return "the model's code reads this weight directly"
        return next((why for name, why in _FRAGILE.items() if re.search(name, module)), None)

    def _in_stack(self, module: str) -> bool:
        return any(within(module, stack) for stack in self._skeleton.stacks)


@cache
def _read_directly(owner: type) -> frozenset[str]:
    """Children whose `.weight` the class computes with, as Mamba does. They cannot be packed."""
    bases = owner.__mro__[: owner.__mro__.index(nn.Module)]
    # Bloom slices its weights only in a tensor-parallel emulation that is off by default.
    sources = (s for s in method_sources(bases, "init|reset") if "pretraining_tp" not in s)
    return frozenset(name for source in sources for name in _DIRECT_READ.findall(source))
