"""A model whose large layers hold their weights only while they run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from bitkiln.storage.tensors.source import TensorSource


def loading_on_demand(
    build: Callable[[], nn.Module],
    tensors: TensorSource,
    keys: Mapping[str, str],
    streams: Callable[[str], bool],
) -> nn.Module:
    """In fp32. `keys` has each parameter path's key, and `streams` picks the paths to drop."""
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = build().float().eval()
    for path, empty in model.state_dict().items():
        owner, name = model.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2]
        if path in keys and streams(path):
            owner.register_forward_pre_hook(partial(_load, tensors, keys[path]))
            owner.register_forward_hook(_drop)
            _drop(owner)
        elif path in keys or empty.is_meta:
            values = tensors.read(keys[path]) if path in keys else torch.zeros(empty.shape)
            owner.load_state_dict({name: values.to(empty.dtype)}, strict=False, assign=True)
    return model.requires_grad_(False)


def _load(tensors: TensorSource, key: str, layer: nn.Module, _: Any) -> None:
    layer.weight = nn.Parameter(tensors.read(key).float(), requires_grad=False)


def _drop(layer: nn.Module, *_: Any) -> None:
    layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
