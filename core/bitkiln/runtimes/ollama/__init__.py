"""Ollama, which pulls a GGUF file from the Hub or imports a local one by its Modelfile."""

import shlex

from bitkiln.records.file_names import gguf_parts
from bitkiln.runtimes.base import Load, Runnable
from bitkiln.runtimes.llama_cpp import LlamaCpp

# Ollama's own engine runs these, with a sliding cache. Its llama.cpp keeps every token.
_OWN_ENGINE = ("gemma3", "gemma4", "gpt_oss")
_KEPT_TOKENS = 4096
_SERVER_BYTES = 70_000_000


class Ollama(LlamaCpp):
    name, label = "ollama", "Ollama"
    states_context = True

    def loads(self, model: Runnable) -> bool:
        return not (model.drafts or gguf_parts(model.file)[1:])

    def run_line(self, model: Runnable) -> str:
        text = ' "Mars looks red."' * bool(model.task)
        think = " --think=false" * model.thinks_unasked
        if model.on_hub:
            return (
                f"ollama run {shlex.quote(f'hf.co/{model.location}:{model.type}')}{text}\n"
                "# A private repo needs ~/.ollama/id_ed25519.pub\n"
                "# added at https://huggingface.co/settings/keys"
            )
        name = model.file.removesuffix(".gguf").lower()[-80:].lstrip("-._")
        path = shlex.quote(f"{model.target}/{model.modelfile}")
        return f"ollama create {name} -f {path} && ollama run {name}{think}{text}"

    def cached_tokens(self, context: int, window: int, model_type: str) -> int:
        slides = window and model_type.startswith(_OWN_ENGINE)
        return super().cached_tokens(context, window + _KEPT_TOKENS if slides else 0, model_type)

    def scratch(self, load: Load) -> int:
        return super().scratch(load) + _SERVER_BYTES
