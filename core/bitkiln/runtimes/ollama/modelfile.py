"""The files that tell Ollama how to run a model: Modelfiles, and their stand-ins on the Hub."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bitkiln.records import tasks
from bitkiln.records.advice import Message, Use
from bitkiln.records.file_names import HUB_PARAMS, HUB_TEMPLATE
from bitkiln.runtimes.base import Runnable
from bitkiln.runtimes.ollama.chat import OllamaChat

TEXT_ALONE = ("qwen35", "qwen35moe", "gemma4", "lfm2")
"""Ollama 0.24 runs these only by its own engine, which takes no projector in a second file."""
NO_PICTURES = (
    "Ollama 0.24 cannot load this family's projector, so the Modelfile leaves it out. llama.cpp "
    "and LM Studio take pictures."
)
NO_DRAFTS = Message(
    "Ollama 0.24 cannot load a file with draft blocks. For that, ", Use("runtime", "ollama"), "."
)
# Ollama has a penalty of its own, and transformers has none.
_NEUTRAL = {"repeat_penalty": 1.0}
_NAMES = {"temp": "temperature", "penalty_repeat": "repeat_penalty"}


@dataclass(frozen=True, kw_only=True)
class OllamaFiles:
    chat: OllamaChat
    stops: Sequence[str]
    sampling: Mapping[str, float]
    """By llama.cpp's names."""

    def of(self, models: Sequence[Runnable]) -> dict[str, str]:
        """For the types of one place. The Hub has one setting for all, which is the first's."""
        if models[0].task:
            embedders = (own for own in models if own.task is tasks.EMBEDDING)
            return {own.modelfile: f"FROM ./{own.file}\n" for own in embedders}
        files = {own.modelfile: self._modelfile(own) for own in models}
        settings = self._settings(models[0]) | ({"stop": list(self.stops)} if self.stops else {})
        files[HUB_PARAMS] = json.dumps(settings, indent=2) + "\n"
        return files | ({HUB_TEMPLATE: self.chat.hub_template} if self.chat.hub_template else {})

    def _settings(self, model: Runnable) -> dict[str, object]:
        sampling = _NEUTRAL | {_NAMES.get(name, name): v for name, v in self.sampling.items()}
        return {**sampling, **({"num_ctx": context} if (context := model.serving.context) else {})}

    def _modelfile(self, model: Runnable) -> str:
        chat, lines = self.chat, [f"FROM ./{model.file}"]
        if model.projector and model.architecture in TEXT_ALONE:
            lines.append("# Ollama 0.24 fails on this family's projector. In a later one, add:")
        if model.projector:
            lines.append("# " * (model.architecture in TEXT_ALONE) + f"FROM ./{model.projector}")
        lines += [f"RENDERER {chat.renderer}"] * bool(chat.renderer)
        lines += [f"PARSER {chat.parser}"] * bool(chat.parser)
        lines += [f"PARAMETER {name} {value}" for name, value in self._settings(model).items()]
        # A Modelfile has no escapes. Ollama also stops at these tokens by their numbers.
        plain = (stop for stop in self.stops if stop.isprintable() and '"' not in stop)
        lines += [f'PARAMETER stop "{stop}"' for stop in plain]
        lines += [f'TEMPLATE """{chat.template}"""'] * bool(chat.template and not chat.renderer)
        return "\n".join(lines) + "\n"
