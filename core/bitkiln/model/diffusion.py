"""A diffusers model's modules and shapes, with no weights behind them."""

import re
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn

from bitkiln.compat import extras
from bitkiln.compat.diffusers import fp32_modules, single_file_classes
from bitkiln.compat.transformers import building_empty, method_sources
from bitkiln.model.config import bad_config, check_counts
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import FLOATS, TensorInfo

DIFFUSION = "diffusion"

_DIRECT_READ = re.compile(r"\bself((?:\.\w+|\[\d+\])*?)\.(weight\b|parameters\(\)\)+\.dtype)")
_NOT_INFERENCE = "init|reset|fuse|load|^_?set_|^from_"


def is_diffusers_config(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config and "architectures" not in config


class DiffusionSkeleton:
    """`module` is on the meta device. Its parameter paths are also the keys in its files."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        check_counts(config)
        model_class = _stock_class(config["_class_name"])
        try:
            with building_empty():
                self.module: Any = model_class.from_config(dict(config))
        except BitkilnError:
            raise
        except Exception as error:
            raise bad_config(error, "diffusers") from None
        self.architecture: str = model_class.__name__
        self.loader = self.architecture
        self.tensors: dict[str, torch.Tensor] = self.module.state_dict()
        self._modules: dict[str, nn.Module] = dict(
            self.module.named_modules(remove_duplicate=False)
        )

    @property
    def loads_from_single_file(self) -> bool:
        lineage = {base.__name__ for base in type(self.module).__mro__}
        listed = not lineage.isdisjoint(single_file_classes())
        return listed and hasattr(self.module, "from_single_file")

    def is_linear(self, key: str) -> bool:
        module, _, name = key.rpartition(".")
        return name == "weight" and isinstance(self._modules.get(module), nn.Linear)

    def stays_fp32(self, key: str) -> bool:
        return any(name in key.split(".") for name in fp32_modules(self.module))

    def reason_to_keep(self, key: str) -> str | None:
        """Why this tensor cannot be quantized; None when it can."""
        owner = self._modules[key.rpartition(".")[0]]
        if self.stays_fp32(key):
            return "the model needs it in high precision"
        if self.tensors[key].ndim < 2 or not self.tensors[key].is_floating_point():
            return "norm or bias"
        if not self.is_linear(key):
            if isinstance(owner, nn.modules.conv._ConvNd):
                return "convolution"
            embeds = isinstance(owner, nn.Embedding) or "embed" in key
            return "embedding" if embeds else "not a linear layer"
        if type(owner) is not nn.Linear:
            return "a special linear layer, which the loader would replace with a plain one"
        return "the model's code reads this weight directly" if key in self._read_directly else None

    def first_misfit(self, infos: Mapping[str, TensorInfo]) -> str | None:
        """The first missing or misshapen tensor, in words; None when all fit."""
        for key, wanted in self.tensors.items():
            if key not in infos:
                return f"{key} is missing"
            if infos[key].shape != tuple(wanted.shape):
                return f"{key} is {list(infos[key].shape)} and the model needs {list(wanted.shape)}"
            if wanted.is_floating_point() and infos[key].dtype not in FLOATS:
                return f"{key} holds {infos[key].dtype} values and not 16- or 32-bit weights"
        return None

    @cached_property
    def _read_directly(self) -> set[str]:
        """Some models cast their inputs to a weight's dtype, which for packed bytes is uint8."""
        keys = set()
        for path, module in self._modules.items():
            owner: type = type(module)
            for child, first_parameter in _direct_reads(owner):
                prefix = f"{path}{child}.".lstrip(".")
                inner = (key for key in self.tensors if key.startswith(prefix))
                keys.add(next(inner, "") if first_parameter else f"{prefix}weight")
        return keys


@cache
def _direct_reads(owner: type) -> frozenset[tuple[str, bool]]:
    """The layers that the class's code reads, each with whether by its first parameter."""
    ours = (base for base in owner.__mro__ if base.__module__.startswith("diffusers.models"))
    bases = (base for base in ours if "Mixin" not in base.__name__)
    return frozenset(
        (re.sub(r"\[(\d+)\]", r".\1", child), what != "weight")
        for source in method_sources(bases, _NOT_INFERENCE)
        for child, what in _DIRECT_READ.findall(source)
    )


def is_in_a_block(key: str) -> bool:
    """Other layers take the input or the time, or give the output. They are few and sensitive."""
    return bool(re.search(r"\.\d+\.", key)) and "embed" not in key


def pipeline_class(name: object) -> Any:
    """None if diffusers has no pipeline of that name."""
    import diffusers

    found = getattr(diffusers, name, None) if isinstance(name, str) else None
    is_one = isinstance(found, type) and issubclass(found, diffusers.DiffusionPipeline)
    return found if is_one else None


def _stock_class(name: object) -> Any:
    extras.require("diffusers", "A diffusion model")
    import diffusers
    from diffusers import models

    found = getattr(models, name, None) if isinstance(name, str) else None
    if not isinstance(found, type) or not issubclass(found, models.ModelMixin):
        raise BitkilnError(
            f"diffusers {diffusers.__version__} has no model class {str(name)[:80]!r}, and bitkiln "
            "runs no other code for diffusion models. Give the model in diffusers' own format, or "
            "upgrade bitkiln if the class is newer."
        )
    return found
