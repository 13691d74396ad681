"""Library settings for a process that is ours: quiet, careful with tokens, and quick."""

import os

_DEFAULTS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "DIFFUSERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    # Huge pages for large tensors: faulting in small ones takes longer than rounding them.
    "THP_MEM_ALLOC_ENABLE": "1",
    # transformers would otherwise send a token to a conversion service.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}


def quiet_libraries() -> None:
    """Call before the engine is imported."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
