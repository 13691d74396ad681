"""Library and allocator settings for bitkiln's own processes, never for a caller's."""

import atexit
import ctypes
import gc
import logging
import os
import platform

# For glibc's mallopt: M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_ARENA_MAX. Left to itself it keeps
# freed tensors in an arena for each thread, and memory creeps up with a model's depth.
_ALLOCATOR = {-1: 32 << 20, -3: 6 << 20, -8: 1}
_DEFAULTS = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "DIFFUSERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    # Huge pages for large tensors: faulting in small ones takes longer than rounding them.
    "THP_MEM_ALLOC_ENABLE": "1",
    # numpy's threads would otherwise spin for a tenth of a second as it loads.
    "OPENBLAS_THREAD_TIMEOUT": "10",
    # bitsandbytes would otherwise spend a second of its import on loading the compiler.
    "TORCHDYNAMO_DISABLE": "1",
    # With AVX-512 bf16, importing bitsandbytes would otherwise download a kernel and run it.
    "LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}",
    # transformers would otherwise send a token to a conversion service.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}


def configure_process() -> None:
    """Call before the engine is imported."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Full collections over the libraries' objects would slow their import, and the exit.
    gc.set_threshold(700, 10, 1000)
    atexit.register(gc.freeze)
    # It warns that it lacks that kernel.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    if platform.libc_ver()[0] == "glibc":
        for setting, amount in _ALLOCATOR.items():
            ctypes.CDLL(None).mallopt(setting, amount)


def time_out_hub_calls() -> None:
    """The client's uploads and commits take no time-out argument, and have none by default."""
    from bitkiln.compat.huggingface_hub import set_process_timeout
    from bitkiln.storage.hub.calls import timeout

    set_process_timeout(timeout())
