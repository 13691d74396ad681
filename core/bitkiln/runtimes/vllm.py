"""vLLM and SGLang, which serve the same formats."""

import shlex

from bitkiln.records.types import BITSANDBYTES, COMPRESSED, DENSE, FP8
from bitkiln.runtimes.base import Runnable, Runtime


class Vllm(Runtime):
    name, label = "vllm", "vLLM"
    formats = (COMPRESSED, FP8, BITSANDBYTES, DENSE)
    ladder = ("w8a16", "fp8", "w4a16")
    usual = ("w4a16", "fp8")

    def run_line(self, model: Runnable) -> str:
        return f"vllm serve {shlex.quote(model.target)}"


class Sglang(Vllm):
    name, label = "sglang", "SGLang"

    def run_line(self, model: Runnable) -> str:
        return f"python -m sglang.launch_server --model-path {shlex.quote(model.target)}"
