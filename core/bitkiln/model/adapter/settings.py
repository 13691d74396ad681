"""What adapter_config.json says about the merge."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bitkiln.model.adapter.patterns import Patterns, matches
from bitkiln.records.errors import BitkilnError

CONFIG = "adapter_config.json"
USE_PEFT = "Merge it with peft's merge_and_unload, and give bitkiln the saved model."
CORRECT_IT = f"Restore the {CONFIG} that was saved with these weights."

_KEEP_ATTACHED = "Quantize the base alone, and load the adapter onto it with peft."
_VARIANTS = {
    "alora_invocation_tokens": f"aLoRA acts on some tokens only. {_KEEP_ATTACHED}",
    "arrow_config": f"Arrow picks among adapters for each token. {_KEEP_ATTACHED}",
    "use_qalora": f"QALoRA pools each layer's inputs. {_KEEP_ATTACHED}",
    "layer_replication": f"It adds layers to the model. {USE_PEFT}",
    "megatron_config": f"It is made for Megatron's split layers. {USE_PEFT}",
    "use_bdlora": f"BD-LoRA has block-diagonal factors. {USE_PEFT}",
    "kasa_config": f"KaSA cuts singular values out of the base. {USE_PEFT}",
    "velora_config": f"VeLoRA keeps tensors of its own. {USE_PEFT}",
    "monteclora_config": f"MonteCLoRA keeps tensors of its own. {USE_PEFT}",
}
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
# These affect only training, or follow from the layers' types and the saved tensors.
_HARMLESS = frozenset(
    (
        *("inference_mode", "lora_dropout", "layers_pattern", "runtime_config", "merge_weights"),
        *("megatron_core", "qalora_group_size", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
        *(f"{init}_config" for init in ("loftq", "eva", "corda", "astra", "lora_ga")),
    )
)
# peft ignores keys that it does not know. These would be a variant from a fork or a later release.
_LIKE_A_VARIANT = re.compile(r"use_(?!q?lora$)\w*(ora|ira|era)")
_LIKE_AN_OPTION = re.compile(r"use_\w+|\w+_config")
_KNOWN_PEFT = (0, 22)


def _is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_rank(value: Any) -> bool:
    return _is_index(value) and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_list(value: Any, test: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(test, value))


def _is_map(value: Any, test: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(map(test, value.values()))


def _is_indices(value: Any) -> bool:
    return _is_list(value, _is_index)


_FLAGS = ("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying", "fan_in_fan_out")
_TEXTS = ("peft_type", "task_type", "base_model_name_or_path", "revision", "peft_version", "bias")
_TYPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "r": ("a whole number above zero", _is_rank),
    "lora_alpha": ("a number", _is_number),
    "rank_pattern": ("an object of whole numbers above zero", lambda v: _is_map(v, _is_rank)),
    "alpha_pattern": ("an object of numbers", lambda v: _is_map(v, _is_number)),
    "init_lora_weights": ("true, false or a method's name", lambda v: isinstance(v, bool | str)),
    "auto_mapping": ("an object", lambda v: isinstance(v, dict)),
    "layers_to_transform": ("a list of layer numbers", lambda v: _is_index(v) or _is_indices(v)),
    "trainable_token_indices": (
        "a list of token ids, or an object of such lists",
        lambda v: _is_indices(v) or _is_map(v, _is_indices),
    ),
    **dict.fromkeys(_FLAGS, ("true or false", lambda v: isinstance(v, bool))),
    **dict.fromkeys(_TEXTS, ("text", _is_text)),
    **dict.fromkeys(
        ("modules_to_save", "target_parameters"),
        ("a list of names", lambda v: _is_list(v, _is_text)),
    ),
    **dict.fromkeys(
        ("target_modules", "exclude_modules"),
        ("a list of names or one pattern", lambda v: _is_text(v) or _is_list(v, _is_text)),
    ),
}


@dataclass(frozen=True)
class Settings:
    """Fields have the names and defaults of peft's LoraConfig."""

    r: int = 8
    lora_alpha: float = 8
    rank_pattern: Mapping[str, int] | None = None
    alpha_pattern: Mapping[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    ensure_weight_tying: bool = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    task_type: str = ""
    auto_mapping: Mapping[str, Any] | None = None
    base_model_name_or_path: str = ""
    revision: str = ""
    peft_version: str = ""
    ignored: tuple[str, ...] = ()
    """Keys that are set, and that peft does not know."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Settings":
        _check_kind(config)
        for name, value in config.items():
            _check_option(name, value)
        _check_init(config.get("init_lora_weights"))
        given = cls.__dataclass_fields__.keys() & _TYPES.keys() & config.keys()
        values = {name: config[name] for name in given if config[name] is not None}
        return cls(**values, ignored=_ignored(config))

    def rank(self, name: str) -> int:
        return int(_by_pattern(self.rank_pattern, self._ranks, name, self.r))

    def scale(self, name: str) -> float:
        rank = self.rank(name)
        alpha = _by_pattern(self.alpha_pattern, self._alphas, name, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """False for a module on which peft would put no adapter."""
        named, excluded = self._selections
        if excluded and _selects(excluded, module):
            return False
        if isinstance(named, frozenset) and module in named:
            return True
        layers = self.layers_to_transform
        numbers = {str(n) for n in ([layers] if isinstance(layers, int) else layers or ())}
        if numbers and numbers.isdisjoint(module.split(".")):
            return False
        everything = isinstance(named, str) and named.lower() == "all-linear"
        return not named or everything or _selects(named, module)

    def trains_a_copy(self, tensor: str) -> bool:
        """Whether peft copied the tensor's module for training, which ends any tie."""
        return any(f"{name}." in tensor for name in self.modules_to_save or ())

    def tokens(self, module: str) -> list[int] | None:
        indices = self.trainable_token_indices
        if isinstance(indices, dict):
            return next((ids for name, ids in indices.items() if module.endswith(name)), None)
        return indices

    @cached_property
    def _ranks(self) -> Patterns:
        return Patterns(self.rank_pattern or (), "rank_pattern")

    @cached_property
    def _alphas(self) -> Patterns:
        return Patterns(self.alpha_pattern or (), "alpha_pattern")

    @cached_property
    def _selections(self) -> list[frozenset[str] | str]:
        options = (self.target_modules, self.exclude_modules)
        return [names if isinstance(names, str) else frozenset(names or ()) for names in options]


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,4}", version)[:3]))


def _check_kind(config: Mapping[str, Any]) -> None:
    kind = config.get("peft_type")
    if kind is None:
        raise BitkilnError(
            f"{CONFIG} has no peft_type, so peft did not save this adapter. "
            "Merge it with the tool that trained it, and give bitkiln the saved model."
        )
    if str(kind).strip().upper() != "LORA":
        raise BitkilnError(
            f"The adapter's peft_type is {_shown(kind)}, and bitkiln merges only LORA. {USE_PEFT}"
        )


def _check_option(name: str, value: Any) -> None:
    if name in _TYPES:
        wanted, test = _TYPES[name]
        if not test(value) and (value is not None or name in ("r", "lora_alpha")):
            raise BitkilnError(
                f"{name} in {CONFIG} must be {wanted}, not {_shown(value)}. Correct the file."
            )
    # peft reads an empty object as the variant with its defaults.
    elif name in _VARIANTS and (value or (value == {} and name != "megatron_config")):
        raise BitkilnError(f"bitkiln cannot merge an adapter with {name}. {_VARIANTS[name]}")


def _ignored(config: Mapping[str, Any]) -> tuple[str, ...]:
    known = {*_TYPES, *_VARIANTS, *_HARMLESS}
    unknown = tuple(name for name, value in config.items() if value and name not in known)
    later = release(config.get("peft_version") or "")[:2] > _KNOWN_PEFT
    for name in filter((_LIKE_AN_OPTION if later else _LIKE_A_VARIANT).fullmatch, unknown):
        raise BitkilnError(
            f"{CONFIG} sets {_shown(name)}, which bitkiln does not know and which may change the "
            f"result. If it only matters in training, remove it. Otherwise: {USE_PEFT}"
        )
    return unknown


def _check_init(init: object) -> None:
    if isinstance(init, str) and init.lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise BitkilnError(
            f"init_lora_weights is {_shown(init)}. PiSSA, OLoRA, CorDA, LoftQ and their like "
            "change the base before training, so the adapter does not fit the published base. "
            f"{USE_PEFT} Or save it again with path_initial_model_for_weight_conversion."
        )


def _shown(value: object) -> str:
    return json.dumps(value)[:80]


def _selects(named: frozenset[str] | str, module: str) -> bool:
    if isinstance(named, str):
        return matches(named, module, tail=False)
    parts = module.split(".")
    return any(".".join(parts[start:]) in named for start in range(len(parts)))


def _by_pattern(
    values: Mapping[str, float] | None, patterns: Patterns, name: str, default: float
) -> float:
    return values.get(patterns.first(name) or name, default) if values else default
