"""Ollama, which pulls a GGUF file from the Hub or imports a local one."""

import shlex

from bitkiln.runtimes.base import Runnable
from bitkiln.runtimes.llama_cpp import LlamaCpp


class Ollama(LlamaCpp):
    name, label = "ollama", "Ollama"

    def run_line(self, model: Runnable) -> str:
        if model.on_hub:
            return (
                f"ollama run {shlex.quote(f'hf.co/{model.location}:{model.type}')}\n"
                "# A private repo needs ~/.ollama/id_ed25519.pub\n"
                "# added at https://huggingface.co/settings/keys"
            )
        path = shlex.quote(f"{model.target}/{model.file}")
        if model.target == ".":
            path = f'"$PWD"/{shlex.quote(model.file)}'
        name = model.file.removesuffix(".gguf").lower()[-80:].lstrip("-._")
        # A temporary file, since the current folder may have a Modelfile of the user's.
        return (
            f"""modelfile=$(mktemp) && printf 'FROM "%s"\\n' {path} > "$modelfile"\n"""
            f'ollama create {name} -f "$modelfile" && ollama run {name}'
        )
