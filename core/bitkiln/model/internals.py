"""Everything that leans on private parts of transformers, and so on its narrow version range."""

import inspect
import io
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import LoadStateDictConfig
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import logging

from bitkiln.records.errors import BitkilnError

# Building a model sets torch's default dtype for the whole process.
_BUILDING = threading.RLock()
_MOST_MODULES = 200_000


@contextmanager
def building_empty() -> Iterator[None]:
    """Modules that are made in here have no weights, and there is a limit to their number."""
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
def aside() -> Iterator[None]:
    """For building and loading real models unseen, and with no trace on the caller's seed."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with _BUILDING, torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        logging.set_verbosity(logging.CRITICAL)
        logging.disable_progress_bar()
        try:
            # compressed-tensors draws progress bars that nothing turns off.
            with torch.device("cpu"), redirect_stderr(io.StringIO()):
                yield
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


def build_empty(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    with building_empty():
        model = model_class._from_config(config, dtype=dtype, experts_implementation="eager")
    return model.eval().requires_grad_(False)


def fill_buffers(model: Any, device: torch.device) -> None:
    """Compute the buffers that no file holds, such as rotary tables, as the stock loader does."""
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = torch.zeros_like(buffer, device=device)
    with torch.device("cpu"):
        model.initialize_weights()


def initializes_without(model: Any, layers: Iterable[torch.nn.Module]) -> bool:
    """Whether loading survives these layers having no `weight`. T5's own set-up reaches for it."""
    removed = {layer: layer._parameters.pop("weight") for layer in layers}
    for module in model.modules():
        module._is_hf_initialized = False
    try:
        model.initialize_weights()
    except AttributeError:
        return False
    finally:
        for layer, weight in removed.items():
            layer._parameters["weight"] = weight
    return True


def tied_paths(model: Any) -> dict[str, str]:
    return dict(model.get_expanded_tied_weights_keys(all_submodels=True))


def fp32_patterns(model: Any, dtype: torch.dtype | None = None) -> list[str]:
    """Modules that the loader widens under `dtype`; without one, all that it never quantizes."""
    return list(model._get_dtype_plan(dtype or torch.float16))


def may_be_missing(model: Any, path: str) -> bool:
    return any(re.search(pattern, path) for pattern in model._keys_to_ignore_on_load_missing or ())


def is_skipped(module_path: str, skip_list: list[str]) -> bool:
    """How transformers reads a bitsandbytes skip list."""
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
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(experts).__name__, {})
    return method in patch.get("quantization_methods", ())


def load_into(model: Any, state: Mapping[str, torch.Tensor], device: torch.device) -> set[str]:
    """Load tensors by file key, with renames and expert fusion. Gives the paths that were set."""
    settings = LoadStateDictConfig(
        device_map={"": device}, weight_mapping=get_model_conversion_mapping(model)
    )
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        info, _ = convert_and_load_state_dict_in_model(model, dict(state), settings)
    finally:
        if bars:
            logging.enable_progress_bar()
    if faults := [*info.conversion_errors, *(path for path, *_ in info.mismatched_keys)]:
        raise BitkilnError(
            f"The tensors of {faults[0]} do not fit config.json. "
            "Use the config that was saved with these weights."
        )
    return set(model.state_dict()) - set(info.missing_keys)


def method_sources(classes: Iterable[type], skipped: str) -> Iterator[str]:
    """The code of the classes' own methods, but for those whose name holds `skipped`, a regex."""
    for owner in classes:
        for name, method in vars(owner).items():
            if inspect.isfunction(method) and not re.search(skipped, name):
                with suppress(OSError):
                    yield inspect.getsource(method)
