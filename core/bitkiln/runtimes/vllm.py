"""vLLM and SGLang, which serve the same formats."""

import shlex

from bitkiln.records.serving import Serving
from bitkiln.records.types import BITSANDBYTES, COMPRESSED, DENSE, FP8
from bitkiln.runtimes.base import GIB, Load, Runnable, Runtime

_USED_SHARE = 0.9
_PREFILL = 8192
"""The most tokens that vLLM takes at once, on a large GPU."""


class Vllm(Runtime):
    name, label = "vllm", "vLLM"
    formats = (COMPRESSED, FP8, BITSANDBYTES, DENSE)
    ladder = ("w8a16", "fp8", "w4a16")
    usual = ("w4a16", "fp8")
    on_mac = False
    settings = ("context", "gpus")
    working_share = 0.03

    def run_line(self, model: Runnable) -> str:
        flags = (f" --{n.replace('_', '-')} {v}" for n, v in self.arguments(model.serving).items())
        return f"vllm serve {shlex.quote(model.target)}{''.join(flags)}"

    def arguments(self, serving: Serving) -> dict[str, float]:
        """The settings that the memory rule assumes, by their names in Python."""
        given = {
            "max_model_len": serving.context,
            "tensor_parallel_size": serving.gpus > 1 and serving.gpus,
            "gpu_memory_utilization": serving.memory and _USED_SHARE,
        }
        return {name: value for name, value in given.items() if value}

    def cached_tokens(self, context: int, window: int, model_type: str) -> int:
        return min(context, window + _PREFILL if window else context)

    def scratch(self, load: Load) -> int:
        """Its trial pass and CUDA graphs, and the sampler's logits for 256 requests."""
        return GIB + 256 * 16 * load.vocabulary

    def reserved(self, serving: Serving) -> int:
        return int((1 - _USED_SHARE) * (serving.memory or 0))


class Sglang(Vllm):
    name, label = "sglang", "SGLang"

    def run_line(self, model: Runnable) -> str:
        serving, line = model.serving, "python -m sglang.launch_server --model-path "
        line += shlex.quote(model.target) + model.context_flag("--context-length")
        line += f" --tp {serving.gpus}" * (serving.gpus > 1)
        if serving.memory:
            share = 1 - self.reserved(serving) / serving.memory
            line += f" --mem-fraction-static {-(-share // 0.01) / 100:.2f}"
        return line

    def cached_tokens(self, context: int, window: int, model_type: str) -> int:
        """Its pool for sliding layers is a share of the whole, whatever their window."""
        return context

    def scratch(self, load: Load) -> int:
        return 0

    def reserved(self, serving: Serving) -> int:
        """What it leaves free by default, for activations and CUDA graphs."""
        memory = serving.memory or 0
        return int(GIB * (3.7 if memory < 20 * GIB else 7 if memory < 60 * GIB else 10))
