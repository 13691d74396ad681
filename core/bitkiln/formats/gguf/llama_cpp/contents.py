"""All that a file for llama.cpp holds beside its tensors. A job's types share it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, cast

from bitkiln.formats.gguf.llama_cpp import naming, rope, sampling
from bitkiln.formats.gguf.llama_cpp.families.base import Family, Settings
from bitkiln.formats.gguf.llama_cpp.layout import Layout
from bitkiln.formats.gguf.llama_cpp.pooling import pooled
from bitkiln.formats.gguf.llama_cpp.tokenizers.check import check_tokenizer
from bitkiln.formats.gguf.llama_cpp.tokenizers.write import vocabulary_of
from bitkiln.formats.reading.source import Model
from bitkiln.model.chat_template import Chat
from bitkiln.records.results.report import Calibration
from bitkiln.runtimes import Runnable
from bitkiln.runtimes.ollama.chat import OllamaChat, ollama_chat
from bitkiln.runtimes.ollama.modelfile import NO_DRAFTS, NO_PICTURES, TEXT_ALONE, OllamaFiles


class Contents:
    def __init__(self, source: Model, family: Family) -> None:
        self._source, self._family = source, family
        self.vocabulary = vocabulary_of(source, family)
        self.pooled = pooled(source, family)
        self.chats = "tokenizer.chat_template" in self.vocabulary.metadata and not self.pooled.task
        adapter = source.adapter.repo.name if source.adapter else None
        self.name = naming.model_name(source.checkpoint.repo.model_name, adapter)
        self._checked = False

    @classmethod
    def of(cls, source: Model, family: Family) -> "Contents":
        derived = source.beside.derived
        if cls not in derived:
            derived[cls] = cls(source, family)
        # The parts read the side files through their mirror, once there is one.
        derived[cls]._source = source
        return cast(Contents, derived[cls])

    def metadata(
        self, settings: Settings, parameters: int, method: str, calibration: Calibration | None
    ) -> dict[str, Any]:
        family, source = self._family, self._source
        return {
            **naming.general(self.name, parameters, self.vocabulary.strips_like_phi3),
            **{sampling.PREFIX + key: value for key, value in self._sampling.items()},
            **naming.history(source, method, calibration),
            **naming.carried(source.checkpoint.metadata),
            **rope.notes(family.rope),
            **{f"{family.architecture}.{key}": value for key, value in settings.items()},
            **self.vocabulary.metadata,
            **self.pooled.metadata,
        }

    def notes(self, layout: Layout) -> list[str]:
        notes = [*self.vocabulary.notes, *self.pooled.notes, *self.ollama.notes]
        notes += filter(None, [self.ollama.problem])
        skeleton = self._source.skeleton
        if layout.projector and getattr(skeleton.config, "audio_config", None):
            notes.append("The projector takes pictures. The model's hearing is left out.")
        elif skeleton.language_model and not layout.projector:
            cause = f", since {layout.blind_because}" * bool(layout.blind_because)
            notes.append(f"The file holds the model's text side only{cause}. It takes no pictures.")
        if layout.projector and self._family.architecture in TEXT_ALONE:
            notes.append(NO_PICTURES)
        return notes + [NO_DRAFTS] * bool(layout.drafts)

    def check(self, written: Mapping[str, Any]) -> None:
        """All types get the same tokenizer, so it is read back once."""
        if self.vocabulary.spec and not self._checked:
            check_tokenizer(written, self._source.beside, self.vocabulary.spec)
            self._checked = True

    @cached_property
    def ollama(self) -> OllamaChat:
        if not self.chats or not (self.vocabulary.spec or self._source.checkpoint.side_files()):
            return OllamaChat()
        template, first = self._source.beside.chat_template, self.vocabulary.first_token

        def render(chat: Chat, **variables: Any) -> str | None:
            prompt = template.render(chat, **variables)
            return prompt and prompt.removeprefix(first)

        return ollama_chat(render, template.texts["default"], self._family.architecture)

    def run_files(self, models: Sequence[Runnable]) -> dict[str, str]:
        files = OllamaFiles(chat=self.ollama, stops=self.vocabulary.stops, sampling=self._sampling)
        return files.of(models)

    @property
    def _sampling(self) -> dict[str, Any]:
        return sampling.sampling(self._source.beside.json("generation_config.json"))
