"""A GGUF file's settings as they are read, so that a setting which nothing reads can be refused."""

from typing import Any

from bitkiln.compat.transformers import (
    GGUF_CONFIG_ARCHS,
    GGUF_CONFIG_DEFAULTS_MAPPING,
    GGUF_CONFIG_MAPPING,
    get_gguf_config,
)
from bitkiln.storage.tensors.gguf.read import Gguf

Config = dict[str, Any]
"""Entries of a transformers config."""

# These are checked through the tensors' shapes, or belong to the model's task.
_IMPLIED = (
    *("vocab_size", "attention.value_length", "feed_forward_length", "context_length"),
    *("attention.causal", "pooling_type", "classifier.output_labels"),
    *(f"dense_{number}_feat_{side}" for number in (2, 3) for side in ("in", "out")),
)


class FileSettings(dict[str, Any]):
    """An architecture's metadata, without its prefix. It records which keys were read."""

    def __init__(self, file: Gguf) -> None:
        super().__init__(file.settings)
        self.gguf = file
        self.asked = set(_IMPLIED)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def maybe(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def has_tensor(self, ending: str) -> bool:
        return any(key.endswith(ending) for key in self.gguf.tensors)

    def head_size(self) -> int:
        width = self["embedding_length"] // self["attention.head_count"]
        return int(self.maybe("attention.key_length", width))

    def rotary_share(self) -> float:
        return float(self.maybe("rope.dimension_count", self.head_size()) / self.head_size())

    def local_experts(self) -> Config:
        count, used = self["expert_count"], self["expert_used_count"]
        return {"num_local_experts": count, "num_experts_per_tok": used}

    def windows(self, usual_period: int) -> Config:
        """Every nth block has full attention, unless the file marks each block."""
        marks = self.maybe("attention.sliding_window_pattern", usual_period)
        if not isinstance(marks, list):
            marks = [(index + 1) % marks != 0 for index in range(self["block_count"])]
        return {"layer_types": ["sliding_attention" if m else "full_attention" for m in marks]}

    def as_transformers_reads(self, model_type: str, table: str) -> Config:
        """For most families this gives only the sizes, and omits rope scaling and head sizes."""
        file = self.gguf
        if file.architecture in GGUF_CONFIG_ARCHS and not table:
            metadata = _Prefixed(self, {"tokenizer.ggml.tokens": 0, **file.metadata})
            return dict(get_gguf_config(metadata, tuple(file.tensors)))
        stem = model_type.removesuffix("_text")
        names = GGUF_CONFIG_MAPPING[table or stem].items()
        config = {ours: self[key] for key, ours in names if ours and key in self}
        config.pop("rope_theta", None)
        return {"model_type": model_type, **GGUF_CONFIG_DEFAULTS_MAPPING.get(stem, {}), **config}


class _Prefixed(dict[str, Any]):
    """The whole metadata, as transformers reads it, with each look-up recorded in `settings`."""

    def __init__(self, settings: FileSettings, metadata: Config) -> None:
        super().__init__(metadata)
        self._asked = settings.asked

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key.partition(".")[2])
        return super().__getitem__(key)
