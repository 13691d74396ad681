"""A transformers config from llama.cpp's metadata.

transformers' own table gives the sizes. It passes over rope scaling, head sizes and more, which
are added here. A setting that nothing reads is refused, since it would change the model.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bitkiln.formats.reading.packed import Unreadable
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import limits
from bitkiln.storage.tensors.gguf.read import Gguf

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""Settings that llama.cpp keeps as tensors."""

Config = dict[str, Any]

_MODEL_TYPES = {"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe"}
# The tensors' shapes hold these to account.
_IMPLIED = ("vocab_size", "attention.value_length", "feed_forward_length", "context_length")
_TOKEN_IDS = {"bos": "bos", "eos": "eos", "padding": "pad"}


class _Settings(dict[str, Any]):
    """An architecture's metadata, which remembers what was asked of it."""

    def __init__(self, file: Gguf) -> None:
        super().__init__(file.settings)
        self.file = file
        self.asked = set(_IMPLIED)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def maybe(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def has_tensor(self, ending: str) -> bool:
        return any(key.endswith(ending) for key in self.file.tensors)

    def head_size(self) -> int:
        width = self["embedding_length"] // self["attention.head_count"]
        return int(self.maybe("attention.key_length", width))

    def rotary_share(self) -> float:
        return float(self.maybe("rope.dimension_count", self.head_size()) / self.head_size())


def rebuild(file: Gguf) -> Config:
    name, settings = file.architecture, _Settings(file)
    if name not in _ARCHITECTURES:
        raise BitkilnError(
            f"This GGUF file's architecture is {name}, which bitkiln cannot turn back into a "
            f"transformers model. It can for {', '.join(_ARCHITECTURES)}. Use the dense original."
        )
    try:
        layers = settings["block_count"]
        limits().check("max_layers", layers, f"The GGUF file claims {layers:,} layers")
        config = _from_transformers(settings) | _ARCHITECTURES[name](settings)
        config["vocab_size"] = file.tensors["token_embd.weight"].shape[0]
    except KeyError as error:
        raise Unreadable(f"This GGUF file has no {error.args[0]}") from None
    except (TypeError, ValueError, ArithmeticError, LookupError, RuntimeError):
        raise Unreadable(f"This GGUF file's settings do not describe a {name} model") from None
    if unread := [key for key in settings if key not in settings.asked]:
        raise Unreadable(f"This GGUF file sets {name}.{unread[0][:80]}, which transformers ignores")
    for theirs, ours in _TOKEN_IDS.items():
        token = file.metadata.get(f"tokenizer.ggml.{theirs}_token_id")
        config[f"{ours}_token_id"] = token if type(token) is int else None
    return config | {
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]],
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }


def _from_transformers(settings: _Settings) -> Config:
    file = settings.file
    if file.architecture in GGUF_CONFIG_ARCHS:
        metadata = _Prefixed(settings, {"tokenizer.ggml.tokens": 0, **file.metadata})
        return dict(get_gguf_config(metadata, tuple(file.tensors)))
    model_type = _MODEL_TYPES.get(file.architecture, file.architecture)
    table = GGUF_CONFIG_MAPPING[model_type]
    config = {ours: settings[key] for key, ours in table.items() if ours and key in settings}
    config.pop("rope_theta", None)
    return {"model_type": model_type, **GGUF_CONFIG_DEFAULTS_MAPPING.get(model_type, {}), **config}


class _Prefixed(dict[str, Any]):
    """The whole metadata, as transformers reads it, with each look-up noted in `settings`."""

    def __init__(self, settings: _Settings, metadata: Config) -> None:
        super().__init__(metadata)
        self._asked = settings.asked

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key.partition(".")[2])
        return super().__getitem__(key)


def _rope(settings: _Settings, partial: bool = False) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": settings.maybe("rope.freq_base", 1e4)}
    if partial:
        rope["partial_rotary_factor"] = settings.rotary_share()
    elif settings.rotary_share() != 1:
        raise Unreadable("This GGUF file rotates only a part of each head")
    kind = settings.maybe("rope.scaling.type", "none")
    if settings.has_tensor(ROPE_TENSORS[0]) and kind == "none":
        return rope | _llama3_rope(settings, rope["rope_theta"])
    if settings.has_tensor(ROPE_TENSORS[1]) and kind in ("none", "longrope"):
        long, short = (settings.file.decode(key).tolist() for key in ROPE_TENSORS[1:])
        return rope | {"rope_type": "longrope", "long_factor": long, "short_factor": short}
    if kind not in ("none", "linear", "yarn") or any(map(settings.has_tensor, ROPE_TENSORS)):
        raise Unreadable(
            f"This GGUF file scales its positions in an unknown way ({str(kind)[:40]})"
        )
    if kind != "none":
        rope |= {"rope_type": kind, "factor": settings["rope.scaling.factor"]}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = settings["rope.scaling.original_context_length"]
    return rope


def _llama3_rope(settings: _Settings, theta: float) -> Config:
    """The file holds only what each frequency is divided by. Llama 3's constants must give that."""
    found, low, high, trained = settings.file.decode(ROPE_TENSORS[0]).float(), 1.0, 4.0, 8192
    factor = found.max().item()
    steps = torch.arange(len(found), device="cpu") / len(found)
    smooth = ((trained / (2 * math.pi * theta**steps) - low) / (high - low)).clamp(0, 1)
    if not torch.allclose(found, 1 / ((1 - smooth) / factor + smooth), rtol=1e-4):
        raise Unreadable("This GGUF file's rope_freqs are not those of Llama 3")
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": trained,
    }


def _decoder(settings: _Settings, partial: bool = False) -> Config:
    return {
        "head_dim": settings.head_size(),
        "num_key_value_heads": settings.maybe(
            "attention.head_count_kv", settings["attention.head_count"]
        ),
        "rope_parameters": _rope(settings, partial),
    }


def _llama(settings: _Settings) -> Config:
    if settings.maybe("expert_count") or settings.maybe("expert_used_count"):
        raise Unreadable("This GGUF file is a Mixtral, whose experts transformers does not map")
    biases = {"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"}
    return _decoder(settings) | {name: settings.has_tensor(key) for name, key in biases.items()}


def _qwen_moe(settings: _Settings) -> Config:
    config = _decoder(settings) | {"moe_intermediate_size": settings["expert_feed_forward_length"]}
    if shared := settings.maybe("expert_shared_feed_forward_length"):
        config["shared_expert_intermediate_size"] = shared
    return config


def _gemma(settings: _Settings, layers_of_27b: int) -> Config:
    """The file lacks the query scale. As in llama.cpp, the 27B model is known by its depth."""
    width = settings["embedding_length"] // settings["attention.head_count"]
    large = settings["block_count"] == layers_of_27b
    return _decoder(settings) | {
        "query_pre_attn_scalar": width if large else settings.head_size(),
        "attn_logit_softcapping": settings.maybe("attn_logit_softcapping"),
        "final_logit_softcapping": settings.maybe("final_logit_softcapping"),
    }


def _gemma3(settings: _Settings) -> Config:
    config = _gemma(settings, 62) | {"model_type": "gemma3_text"}
    local = {"rope_type": "default", "rope_theta": settings.maybe("rope.freq_base_swa", 1e4)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    if "attention.sliding_window" not in settings:
        config["layer_types"] = ["full_attention"] * settings["block_count"]
    return config | {"rope_parameters": ropes}


def _phi3(settings: _Settings) -> Config:
    config = _decoder(settings, partial=True)
    trained = settings.maybe("rope.scaling.original_context_length", settings["context_length"])
    if factor := settings.maybe("rope.scaling.attn_factor"):
        config["rope_parameters"]["attention_factor"] = factor
    window = settings.maybe("attention.sliding_window") or None
    return config | {"original_max_position_embeddings": trained, "sliding_window": window}


def _stablelm(settings: _Settings) -> Config:
    # Its converter says parallel unless told otherwise; llama.cpp goes by the tensors.
    settings.maybe("use_parallel_residual")
    return _decoder(settings, partial=True) | {
        "use_qkv_bias": settings.has_tensor("attn_q.bias"),
        "use_parallel_residual": not settings.has_tensor("ffn_norm.weight"),
    }


def _gpt2(settings: _Settings) -> Config:
    return {"n_positions": settings["context_length"], "n_inner": settings["feed_forward_length"]}


def _bloom(settings: _Settings) -> Config:
    settings.maybe("attention.head_count_kv")
    return {}


def _described(settings: _Settings) -> Config:
    """transformers reads these settings in full, but for two that the tensors' names repeat."""
    settings.maybe("attention.recurrent_layers")
    settings.maybe("nextn_predict_layers")
    return {}


_ARCHITECTURES: dict[str, Callable[[_Settings], Config]] = {
    "llama": _llama,
    "qwen2": _decoder,
    "qwen3": _decoder,
    "qwen2moe": _qwen_moe,
    "qwen3moe": _qwen_moe,
    "qwen35": _described,
    "qwen35moe": _described,
    "gemma2": lambda settings: _gemma(settings, 46),
    "gemma3": _gemma3,
    "phi3": _phi3,
    "stablelm": _stablelm,
    "lfm2": _described,
    "gpt2": _gpt2,
    "bloom": _bloom,
}
