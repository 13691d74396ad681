"""From a text's hidden states to its vector, as a sentence-transformers model's files say."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitkiln.records.errors import BitkilnError

_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, places: states[0],
    "max": lambda states, places: states.amax(0),
    "mean": lambda states, places: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, places: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, places: places @ states / places.sum(),
    "lasttoken": lambda states, places: states[-1],
}
# Older files have a flag for each mode, in the same order.
_FLAGS = (
    *("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens"),
    *("weightedmean_tokens", "lasttoken"),
)
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU")
KNOWN_MODULES = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")


class Pooling:
    """With no module added it takes the mean, as sentence-transformers does."""

    def __init__(self) -> None:
        self.includes_prompt = True
        self._modes = ["mean"]
        self._steps: list[Callable[[Tensor], Tensor]] = []

    def add(
        self, kind: str, config: dict[str, Any], weights: Callable[[], dict[str, Tensor]]
    ) -> None:
        """Append a module, one of `KNOWN_MODULES`."""
        if kind == "Pooling":
            self._modes = modes_of(config)
            self.includes_prompt = bool(config.get("include_prompt", True))
        elif kind == "Dense":
            self._steps.append(_dense(config, weights()))
        elif kind == "LayerNorm":
            held = weights()
            scale, bias = held["norm.weight"], held["norm.bias"]
            self._steps.append(lambda x: nn.functional.layer_norm(x, x.shape, scale, bias))
        elif kind == "Normalize":
            self._steps.append(partial(nn.functional.normalize, dim=0))

    def __call__(self, states: Tensor, counted: Tensor) -> Tensor:
        """`states` are one text's [tokens, width], and `counted` says which tokens are pooled."""
        places = torch.arange(1.0, len(states) + 1, device=states.device)[counted]
        vector = torch.cat([_MODES[mode](states[counted], places) for mode in self._modes])
        for step in self._steps:
            vector = step(vector)
        return vector


def modes_of(config: dict[str, Any]) -> list[str]:
    flags = zip(_MODES, _FLAGS, strict=True)
    flagged = [mode for mode, flag in flags if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def _dense(config: dict[str, Any], weights: dict[str, Tensor]) -> Callable[[Tensor], Tensor]:
    name = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    pooled = config.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    if name not in _ACTIVATIONS or not pooled:
        raise BitkilnError(f"bitkiln cannot run this model's Dense module ({name[:40]}).")
    activation = getattr(nn, name)()

    def project(vector: Tensor) -> Tensor:
        found: Tensor = activation(
            nn.functional.linear(vector, weights["linear.weight"], weights.get("linear.bias"))
        )
        if not config.get("use_residual"):
            return found
        skip = weights.get("residual.weight")
        return found + (vector if skip is None else skip @ vector)

    return project
