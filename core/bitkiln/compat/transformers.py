"""Private names of transformers."""

import inspect
import io
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers.utils import logging

from bitkiln.compat.moved import private_names
from bitkiln.compat.torch import parameter_slots
from bitkiln.records.errors import BitkilnError

with private_names("transformers"):
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        WeightRenaming,
        convert_and_load_state_dict_in_model,
        rename_source_key,
        revert_weight_conversion,
    )
    from transformers.integrations import gguf
    from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
    from transformers.integrations.moe import _default_apply_gate
    from transformers.modeling_utils import LoadStateDictConfig, PreTrainedModel
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
    from transformers.quantizers.quantizers_utils import should_convert_module

    # Assigning to a flag that was renamed would raise nothing.
    if "_is_hf_initialized" not in PreTrainedModel._initialize_weights.__code__.co_consts:
        raise AttributeError("modules have no _is_hf_initialized")

__all__ = [
    "GGUF_CONFIG_ARCHS",
    "GGUF_CONFIG_DEFAULTS_MAPPING",
    "GGUF_CONFIG_MAPPING",
    "get_gguf_config",
]

# Building a model sets torch's default dtype for the whole process.
_BUILDING = threading.RLock()
_MOST_MODULES = 200_000
GGUF_CONFIG_ARCHS = {"qwen35": "5.17", "qwen35moe": "5.18", "lfm2": "5.20"}
"""The architectures whose config transformers rebuilds itself, and since which version."""


def _require(version: str, purpose: str) -> None:
    if Version(transformers.__version__).release < Version(version).release:
        raise BitkilnError(
            f"{purpose} needs transformers {version} or later. "
            f"Run: pip install 'transformers>={version}'"
        )


def get_gguf_config(metadata: Mapping[str, Any], tensor_names: tuple[str, ...]) -> Any:
    name = metadata["general.architecture"]
    _require(GGUF_CONFIG_ARCHS[name], f"A {name} GGUF file")
    with private_names("transformers"):
        convert = gguf.get_gguf_config
    return convert(metadata, tensor_names)


@contextmanager
def building_empty() -> Iterator[None]:
    """Build modules without weights, and refuse a config that makes too many."""
    built, builder = 0, threading.get_ident()

    def count(*_: object) -> None:
        nonlocal built
        built += threading.get_ident() == builder
        if built > _MOST_MODULES:
            raise BitkilnError(
                f"config.json describes over {_MOST_MODULES:,} modules, more than any real model "
                "has. Correct the file."
            )

    hook = torch.nn.modules.module.register_module_module_registration_hook(count)
    try:
        with _BUILDING, torch.device("meta"):
            yield
    finally:
        hook.remove()


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    # disable_progress_bar would also reset the caller's settings in huggingface_hub.
    before = logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


@contextmanager
def quietly() -> Iterator[None]:
    """Build and load real models without output, and leave the caller's random state as it was."""
    verbosity = logging.get_verbosity()
    with _BUILDING, torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        logging.set_verbosity(logging.CRITICAL)
        try:
            # compressed-tensors draws progress bars that nothing turns off.
            with torch.device("cpu"), _no_progress_bars(), redirect_stderr(io.StringIO()):
                yield
        finally:
            logging.set_verbosity(verbosity)


def build(model_class: Any, config: Any, **options: Any) -> Any:
    with private_names("transformers"):
        from_config = model_class._from_config
    return from_config(config, **options)


def build_empty(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    with building_empty():
        model = build(model_class, config, dtype=dtype, experts_implementation="eager")
    return model.eval().requires_grad_(False)


def fill_buffers(model: Any, device: torch.device) -> None:
    """Compute the buffers that no file holds, such as rotary tables, as the stock loader does."""
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, torch.zeros_like(buffer, device=device))
    with torch.device("cpu"):
        model.initialize_weights()


def initializes_without(model: Any, layers: Iterable[torch.nn.Module]) -> bool:
    """Whether the model initializes when these layers have no `weight`. T5 does not."""
    removed = {layer: parameter_slots(layer).pop("weight") for layer in layers}
    for module in model.modules():
        module._is_hf_initialized = False
    try:
        model.initialize_weights()
    except AttributeError:
        return False
    finally:
        for layer, weight in removed.items():
            parameter_slots(layer)["weight"] = weight
    return True


def tied_paths(model: Any) -> dict[str, str]:
    return dict(model.get_expanded_tied_weights_keys(all_submodels=True))


@private_names("transformers")
def fp32_patterns(model: Any, dtype: torch.dtype | None = None) -> list[str]:
    """Modules that the loader keeps in fp32 under `dtype`, or else all it never quantizes."""
    return list(model._get_dtype_plan(dtype or torch.float16))


@private_names("transformers")
def may_be_missing(model: Any, path: str) -> bool:
    return any(re.search(pattern, path) for pattern in model._keys_to_ignore_on_load_missing or ())


def is_skipped(module_path: str, skip_list: list[str]) -> bool:
    """Whether a skip list covers the module, by the rule that transformers uses."""
    return not should_convert_module(module_path, skip_list)


def key_converter(
    model: Any, tensors: Mapping[str, torch.Tensor]
) -> Callable[[str], tuple[str, bool]]:
    """A function from a file key to its parameter path, and whether loading reshapes it."""
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    prefix = model.base_model_prefix

    def convert(key: str) -> tuple[str, bool]:
        path, pattern = rename_source_key(key, renamings, converters, prefix, tensors)
        if path not in tensors and key in tensors:
            path, pattern = rename_source_key(key, [], [], prefix, tensors)
        return path, pattern is not None

    return convert


def saved_key(model: Any, path: str) -> str:
    """The key under which `save_pretrained` writes a parameter, if it writes it whole."""
    keys = list(revert_weight_conversion(model, {path: model.get_parameter(path)}))
    return keys[0] if len(keys) == 1 else path


def unstacks_when_quantized(experts: torch.nn.Module, method: str) -> bool:
    """Whether the loader replaces these experts with linear layers, as it does Llama 4's."""
    patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(experts).__name__, {})
    return method in patch.get("quantization_methods", ())


def load_into(model: Any, state: Mapping[str, torch.Tensor], device: torch.device) -> set[str]:
    """Load tensors by file key, with renames and expert fusion. Returns the paths set."""
    settings = LoadStateDictConfig(
        device_map={"": device}, weight_mapping=get_model_conversion_mapping(model)
    )
    with _BUILDING, _no_progress_bars():
        info, _ = convert_and_load_state_dict_in_model(model, dict(state), settings)
    if faults := [*info.conversion_errors, *(path for path, *_ in info.mismatched_keys)]:
        raise BitkilnError(
            f"The tensors of {faults[0]} do not fit config.json. "
            "Use the config that was saved with these weights."
        )
    return set(model.state_dict()) - set(info.missing_keys)


def gate(experts: Any, gate_up: torch.Tensor) -> torch.Tensor:
    """The experts' activation of their fused gate and up projections."""
    own = getattr(experts, "_apply_gate", None)
    activated: torch.Tensor = own(gate_up) if own else _default_apply_gate(experts, gate_up)
    return activated


def method_sources(classes: Iterable[type], skipped: str) -> Iterator[str]:
    """The source code of the classes' own methods, except those matching the regex `skipped`."""
    for owner in classes:
        for name, method in vars(owner).items():
            if inspect.isfunction(method) and not re.search(skipped, name):
                with suppress(OSError):
                    yield inspect.getsource(method)
