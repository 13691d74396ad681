"""Settings for a process that is ours, where libraries must not talk over our progress."""

import os

_DEFAULTS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "DIFFUSERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    # transformers would otherwise send a token to a conversion service.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}


def quiet_libraries() -> None:
    """Call before the engine is imported."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
