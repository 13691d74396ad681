"""The files that tell Ollama how to run a model: Modelfiles, and their stand-ins on the Hub."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bitkiln.records.file_names import HUB_PARAMS, HUB_TEMPLATE
from bitkiln.runtimes.base import Runnable
from bitkiln.runtimes.ollama.chat import OllamaChat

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
        files = {own.modelfile: self._modelfile(own) for own in models}
        settings = self._settings(models[0]) | ({"stop": list(self.stops)} if self.stops else {})
        files[HUB_PARAMS] = json.dumps(settings, indent=2) + "\n"
        return files | ({HUB_TEMPLATE: self.chat.hub_template} if self.chat.hub_template else {})

    def _settings(self, model: Runnable) -> dict[str, object]:
        sampling = _NEUTRAL | {_NAMES.get(name, name): v for name, v in self.sampling.items()}
        return {**sampling, **({"num_ctx": context} if (context := model.serving.context) else {})}

    def _modelfile(self, model: Runnable) -> str:
        chat, lines = self.chat, [f"FROM ./{model.file}"]
        lines += [f"RENDERER {chat.renderer}"] * bool(chat.renderer)
        lines += [f"PARSER {chat.parser}"] * bool(chat.parser)
        lines += [f"PARAMETER {name} {value}" for name, value in self._settings(model).items()]
        # A Modelfile has no escapes. Ollama also stops at these tokens by their numbers.
        plain = (stop for stop in self.stops if stop.isprintable() and '"' not in stop)
        lines += [f'PARAMETER stop "{stop}"' for stop in plain]
        lines += [f'TEMPLATE """{chat.template}"""'] * bool(chat.template and not chat.renderer)
        return "\n".join(lines) + "\n"
