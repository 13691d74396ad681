"""The programs that run an output: the types that suit each, its memory rule and its run line."""

from bitkiln.records.types import COMPRESSED, FP8, GGUF, MLX
from bitkiln.runtimes.base import Load, Runnable, Runtime
from bitkiln.runtimes.libraries import ComfyUi, Diffusers, Transformers
from bitkiln.runtimes.llama_cpp import LlamaCpp, LmStudio
from bitkiln.runtimes.mlx import Mlx
from bitkiln.runtimes.ollama import Ollama
from bitkiln.runtimes.vllm import Sglang, Vllm

__all__ = ["RUNTIMES", "Load", "Runnable", "Runtime", "home_of"]

RUNTIMES: dict[str, Runtime] = {
    kind.name: kind()
    for kind in (Ollama, LmStudio, LlamaCpp, Mlx, Vllm, Sglang, Transformers, Diffusers, ComfyUi)
}
_HOMES = {GGUF: "llama.cpp", MLX: "mlx", COMPRESSED: "vllm", FP8: "vllm"}


def home_of(format: str, *, diffusion: bool) -> Runtime:
    """Where a format's files run, for a job that names no runtime."""
    return RUNTIMES["diffusers" if diffusion else _HOMES.get(format, "transformers")]
