"""An adapter that mlx-lm trained, under the names and in the layout that peft would give it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import Span
from bitkiln.storage.tensors.source import TensorSource

STEM = "adapters"
_FACTOR = re.compile(r"(.+)\.lora_([ab])")


def peft_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Any other config stays as it is."""
    given = config.get("lora_parameters")
    if "peft_type" in config or not isinstance(given, dict):
        return config
    rank, scale = given.get("rank"), given.get("scale")
    if type(rank) is not int or not isinstance(scale, int | float):
        raise BitkilnError(
            "The adapter's lora_parameters lack a rank or a scale. Restore the config that mlx-lm "
            "saved with these weights."
        )
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": scale * rank,
        "use_dora": config.get("fine_tune_type") == "dora",
        "base_model_name_or_path": config.get("model"),
    }


class MlxFactors(TensorSource):
    """mlx-lm holds both factors transposed."""

    def __init__(self, stored: TensorSource) -> None:
        if any(".switch_mlp." in key for key in stored.infos):
            raise BitkilnError(
                "bitkiln does not merge mlx-lm's adapters on experts. Merge it with mlx_lm.fuse, "
                "and give the folder that it saves."
            )
        self._stored, self._keys = stored, {_peft_key(key): key for key in stored.infos}
        self.infos = {
            key: replace(info, shape=info.shape[::-1]) if _FACTOR.fullmatch(own) else info
            for key, own in self._keys.items()
            for info in [stored.infos[own]]
        }

    def read(self, key: str) -> torch.Tensor:
        values = self._stored.read(own := self._keys[key])
        return values.T.contiguous() if _FACTOR.fullmatch(own) else values

    def spans(self, key: str) -> list[Span]:
        return self._stored.spans(self._keys[key])


def _peft_key(key: str) -> str:
    if not (found := _FACTOR.fullmatch(key)):
        return re.sub(r"\.m$", ".lora_magnitude_vector", key)
    module, side = found[1], found[2].upper()
    embeds = module.endswith("embed_tokens")
    return f"{module}.lora_embedding_{side}" if embeds else f"{module}.lora_{side}.weight"
