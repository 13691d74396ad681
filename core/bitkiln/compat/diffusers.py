"""Private names of diffusers."""

from collections.abc import Callable
from typing import Any

from bitkiln.compat.moved import private_names


@private_names("diffusers")
def single_file_classes() -> set[str]:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    return set(SINGLE_FILE_LOADABLE_CLASSES)


@private_names("diffusers")
def fp32_modules(model: Any) -> list[str]:
    names = model._keep_in_fp32_modules or ()
    return [names] if isinstance(names, str) else list(names)


@private_names("diffusers")
def single_file_converter(class_name: str) -> Callable[..., dict[str, Any]]:
    """From an original checkpoint's tensors to diffusers'."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    convert: Callable[..., dict[str, Any]]
    convert = SINGLE_FILE_LOADABLE_CLASSES[class_name]["checkpoint_mapping_fn"]
    return convert
