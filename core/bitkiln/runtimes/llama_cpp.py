"""llama.cpp, and LM Studio, which is built on it."""

import shlex

from bitkiln.records.types import GGUF
from bitkiln.runtimes.base import Runnable, Runtime


class LlamaCpp(Runtime):
    name = label = "llama.cpp"
    formats = (GGUF,)
    ladder = (
        *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "iq4_xs"),
        *("q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
    )
    usual = ("q4_k_m",)

    def run_line(self, model: Runnable) -> str:
        given = f"-m {shlex.quote(f'{model.target}/{model.file}')}"
        if model.on_hub:
            given = f"-hf {shlex.quote(f'{model.location}:{model.type}')}"
        line = f"llama-cli {given}"
        if not model.chats:
            line = (
                "# This model has no chat template. To continue a text:\n"
                f'llama-completion {given} -p "The capital of France is" -n 20'
            )
        private = "\n# For a private repo, llama.cpp needs HF_TOKEN in its environment."
        return line + private * model.on_hub


class LmStudio(LlamaCpp):
    name, label = "lmstudio", "LM Studio"

    def run_line(self, model: Runnable) -> str:
        if not model.on_hub:
            return f"lms import --copy {shlex.quote(f'{model.target}/{model.file}')}\nlms chat"
        download = shlex.join(["hf", "download", model.location, model.file])
        return (
            f'folder=$(mktemp -d) && {download} --local-dir "$folder" && '
            f'lms import "$folder"/{shlex.quote(model.file)}\nlms chat'
        )
