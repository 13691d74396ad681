"""A model's modules and shapes, with no weights behind them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from bitkiln.compat.transformers import build_empty, tied_paths
from bitkiln.model.classes import BARE, class_for, remote_auto_class
from bitkiln.model.config import bad_config, check_tables, load_config
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.records.errors import BitkilnError

CAUSAL = "causal"
ENCODER_DECODER = "encoder-decoder"
VISION_LANGUAGE = "vision-language"
SPEECH = "speech"
ENCODER = "encoder"
CLASSIFIER = "classifier"

# The first mapping that lists a class gives its kind and the Auto class that loads it.
_AUTO_CLASSES = (
    ("IMAGE_TEXT_TO_TEXT", "ImageTextToText", VISION_LANGUAGE),
    ("SPEECH_SEQ_2_SEQ", "SpeechSeq2Seq", SPEECH),
    ("SEQ_TO_SEQ_CAUSAL_LM", "Seq2SeqLM", ENCODER_DECODER),
    ("CAUSAL_LM", "CausalLM", CAUSAL),
    ("CTC", "CTC", SPEECH),
    ("MASKED_LM", "MaskedLM", ENCODER),
    ("SEQUENCE_CLASSIFICATION", "SequenceClassification", CLASSIFIER),
    ("TOKEN_CLASSIFICATION", "TokenClassification", CLASSIFIER),
    ("QUESTION_ANSWERING", "QuestionAnswering", CLASSIFIER),
    ("IMAGE_CLASSIFICATION", "ImageClassification", CLASSIFIER),
    ("AUDIO_CLASSIFICATION", "AudioClassification", CLASSIFIER),
)


class Skeleton:
    """`module` is on the meta device. `code` is the repo's Python files, if it is built by them."""

    def __init__(
        self,
        config: Mapping[str, Any],
        dtype: str = "F32",
        code: Mapping[str, bytes] | None = None,
    ) -> None:
        self.config, model_class = load_config(config, code)
        try:
            self.module: Any = build_empty(model_class, self.config, TORCH_DTYPES[dtype])
        except BitkilnError:
            raise
        except Exception as error:
            raise bad_config(error) from None
        check_tables(self.module)
        self.dtype = dtype
        self.model_type: str = self.config.model_type
        self.architecture: str = model_class.__name__
        self.remote = code is not None
        self.loader, self.kind = self._identify(config)
        self.tensors: dict[str, torch.Tensor] = self.module.state_dict()

    @cached_property
    def ties(self) -> dict[str, str]:
        """Parameter paths that share another's values, each with that other path."""
        return tied_paths(self.module)

    @cached_property
    def linears(self) -> dict[str, nn.Module]:
        modules = self.module.named_modules(remove_duplicate=False)
        return {path: found for path, found in modules if isinstance(found, nn.Linear | Conv1D)}

    @cached_property
    def stacks(self) -> list[str]:
        """The outermost lists of blocks that hold linear layers, in the order of definition."""
        holders = {
            path[:end] for path in self.linears for end, mark in enumerate(path) if mark == "."
        }
        found: list[str] = []
        for path, module in self.module.named_modules():
            if (
                isinstance(module, nn.ModuleList)
                and not any(within(path, stack) for stack in found)
                and any(f"{path}.{index}" in holders for index in range(len(module)))
            ):
                found.append(path)
        return found

    @cached_property
    def language_model(self) -> str:
        """The path of the text model inside a multimodal one; empty for any other model."""
        text = self.config.get_text_config(decoder=True)
        if type(text) is type(self.config) or not self.module.can_generate():
            return ""
        modules = self.module.named_modules()
        return next((path for path, m in modules if getattr(m, "config", None) is text), "")

    @cached_property
    def views(self) -> list["Skeleton"]:
        """Other models that load from the same files: without the head, and the text model."""
        tasks = [] if self.remote else [BARE, *["CAUSAL_LM"] * bool(self.language_model)]
        found = []
        for name in {class_for(task, self.model_type): None for task in tasks}:
            if name and name != self.architecture:
                text = self.config.get_text_config(decoder=True)
                half = getattr(transformers, name).config_class is type(text)
                with suppress(BitkilnError):
                    config = json.loads((text if half else self.config).to_json_string(False))
                    found.append(Skeleton(config | {"architectures": [name]}))
        return found

    def is_transposed(self, module_path: str) -> bool:
        """GPT-2's Conv1D keeps its weight as [inputs, outputs]."""
        return isinstance(self.linears.get(module_path), Conv1D)

    def _identify(self, config: Mapping[str, Any]) -> tuple[str, str]:
        """The class that a user loads it with, and its kind."""
        remote = remote_auto_class(config) if self.remote else None
        for mapping, auto, kind in _AUTO_CLASSES:
            names = getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES")
            if remote == f"AutoModelFor{auto}" or names.get(self.model_type) == self.architecture:
                if kind == ENCODER_DECODER and hasattr(self.config, "audio_config"):
                    kind = SPEECH
                return f"AutoModelFor{auto}", kind
        base = modeling_auto.MODEL_MAPPING_NAMES.get(self.model_type) == self.architecture
        kind = CLASSIFIER if "Classification" in self.architecture else ENCODER
        if self.architecture.endswith("ForCausalLM"):
            kind = CAUSAL
        return remote or ("AutoModel" if base else self.architecture), kind


def within(path: str, parent: str) -> bool:
    """Whether `path` is `parent` or lies under it. Everything lies under the empty path."""
    return not parent or path == parent or path.startswith(parent + ".")
