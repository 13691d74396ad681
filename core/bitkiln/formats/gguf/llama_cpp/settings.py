"""A transformers config from llama.cpp's metadata.

transformers' own table gives the sizes. It passes over rope scaling, head sizes and more, which
are added here. A setting that nothing reads is refused, since it would change the model.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bitkiln.formats.gguf.llama_cpp.families.gemma import NO_CAP, query_scalar
from bitkiln.formats.gguf.llama_cpp.families.llama import Granite
from bitkiln.formats.gguf.llama_cpp.rope import DIVISORS, LLAMA3, LONG, SHORT, TENSORS, tables
from bitkiln.formats.reading.packed import Unreadable
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import limits
from bitkiln.storage.tensors.gguf.read import Gguf

Config = dict[str, Any]

_MODEL_TYPES = {"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe", "gpt-oss": "gpt_oss"}
_LIKE_LLAMA = ("smollm3", "granite", "granitemoe", "gpt-oss", "gemma4")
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
    table = GGUF_CONFIG_MAPPING["llama" if file.architecture in _LIKE_LLAMA else model_type]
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
    if settings.has_tensor(DIVISORS) and kind == "none":
        return rope | _llama3_rope(settings, rope["rope_theta"])
    if settings.has_tensor(LONG) and kind in ("none", "longrope"):
        long, short = (settings.file.decode(key).tolist() for key in (LONG, SHORT))
        return rope | {"rope_type": "longrope", "long_factor": long, "short_factor": short}
    if kind not in ("none", "linear", "yarn") or any(map(settings.has_tensor, TENSORS)):
        raise Unreadable(
            f"This GGUF file scales its positions in an unknown way ({str(kind)[:40]})"
        )
    if kind != "none":
        rope |= {"rope_type": kind, "factor": settings["rope.scaling.factor"]}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = settings["rope.scaling.original_context_length"]
    return rope


def _llama3_rope(settings: _Settings, theta: float) -> Config:
    """The file holds only what each frequency is divided by. The constants must give that."""
    found, metadata = settings.file.decode(DIVISORS).float(), settings.file.metadata
    usual = {"factor": found.max().item(), **LLAMA3}
    rope: Config = {
        name: type(v)(metadata.get(f"bitkiln.rope.{name}", v)) for name, v in usual.items()
    }
    rope |= {"rope_type": "llama3", "rope_theta": theta}
    if not torch.allclose(found, tables(rope, 2 * len(found))[DIVISORS], rtol=1e-4):
        raise Unreadable("This GGUF file's rope_freqs are not those of Llama 3")
    return rope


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
    return _decoder(settings) | _biases(settings)


def _biases(settings: _Settings) -> Config:
    biases = {"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"}
    return {name: settings.has_tensor(key) for name, key in biases.items()}


def _qwen_moe(settings: _Settings) -> Config:
    config = _decoder(settings) | {"moe_intermediate_size": settings["expert_feed_forward_length"]}
    if settings.file.architecture == "qwen2moe":
        config["qkv_bias"] = settings.has_tensor("attn_q.bias")
    if shared := settings.maybe("expert_shared_feed_forward_length"):
        config["shared_expert_intermediate_size"] = shared
    return config


def _smollm3(settings: _Settings) -> Config:
    return _decoder(settings) | {"no_rope_layer_interval": 4}


def _granite(settings: _Settings) -> Config:
    plain = {"attention.scale": settings.head_size() ** -0.5}
    scales = {name: settings.maybe(key) or plain.get(key, 1.0) for key, name in Granite.scales}
    return _decoder(settings) | _biases(settings) | scales


def _local_experts(settings: _Settings) -> Config:
    return {
        "num_local_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
    }


def _windows(settings: _Settings, usual: int) -> Config:
    """Every nth block has full attention, unless the file marks each block."""
    marks = settings.maybe("attention.sliding_window_pattern", usual)
    if not isinstance(marks, list):
        marks = [(index + 1) % marks != 0 for index in range(settings["block_count"])]
    return {"layer_types": ["sliding_attention" if mark else "full_attention" for mark in marks]}


def _gpt_oss(settings: _Settings) -> Config:
    config = _decoder(settings) | _local_experts(settings) | _windows(settings, 2)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"]["truncate"] = False
    return config | {
        "intermediate_size": settings["expert_feed_forward_length"],
        "sliding_window": settings["attention.sliding_window"],
    }


def _gemma(settings: _Settings, period: int) -> Config:
    sizes = (settings[key] for key in ("block_count", "embedding_length", "attention.head_count"))
    layers, width, heads = sizes
    scalar = query_scalar(settings.file.architecture, layers, width, heads, settings.head_size())
    caps = {
        name: settings.maybe(name) for name in ("attn_logit_softcapping", "final_logit_softcapping")
    }
    return {
        **_decoder(settings),
        **_windows(settings, period),
        **{name: cap if cap and cap < NO_CAP else None for name, cap in caps.items()},
        "query_pre_attn_scalar": round(scalar / settings.maybe("rope.scaling.attn_factor", 1) ** 4),
    }


def _two_ropes(settings: _Settings, full: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": settings.maybe("rope.freq_base_swa", 1e4)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def _gemma3(settings: _Settings) -> Config:
    config = _gemma(settings, 6 if "attention.sliding_window" in settings else 1)
    return config | _two_ropes(settings, config["rope_parameters"]) | {"model_type": "gemma3_text"}


def _gemma4(settings: _Settings) -> Config:
    config, layers = _windows(settings, 6), settings["block_count"]
    widths, heads = (
        value if isinstance(value := settings[key], list) else [value] * layers
        for key in ("feed_forward_length", "attention.head_count_kv")
    )
    full = [n for n, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    divisors, local = settings.file.decode(DIVISORS).float(), settings["attention.key_length_swa"]
    turning = divisors[divisors < 1e20]
    if settings.rotary_share() != 1 or settings.maybe("rope.dimension_count_swa", local) != local:
        raise Unreadable("This GGUF file rotates only a part of each head")
    rope = {"rope_type": "proportional", "rope_theta": settings["rope.freq_base"]}
    rope["partial_rotary_factor"] = len(turning) / len(divisors)
    if (factor := turning.unique().item()) != 1:
        rope["factor"] = factor
    settings.maybe("attention.value_length_swa")
    experts = settings.maybe("expert_count")
    return (
        config
        | _two_ropes(settings, rope)
        | {
            "model_type": "gemma4_text",
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "head_dim": local,
            "num_key_value_heads": heads[0],
            "per_layer_config": {
                str(n): {"head_dim": settings.head_size(), "num_key_value_heads": heads[n]}
                for n in full
            },
            "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in settings.file.tensors,
            "sliding_window": settings["attention.sliding_window"],
            "num_kv_shared_layers": settings.maybe("attention.shared_kv_layers", 0),
            "hidden_size_per_layer_input": settings["embedding_length_per_layer_input"],
            "vocab_size_per_layer_input": settings.file.tensors["token_embd.weight"].shape[0],
            "final_logit_softcapping": settings.maybe("final_logit_softcapping") or None,
            "enable_moe_block": bool(experts),
            "num_experts": experts,
            "top_k_experts": settings.maybe("expert_used_count"),
            "moe_intermediate_size": settings.maybe("expert_feed_forward_length"),
        }
    )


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
        "qk_layernorm": settings.has_tensor("attn_q_norm.weight"),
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
    "gemma2": lambda settings: _gemma(settings, 2),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": lambda settings: _granite(settings) | _local_experts(settings),
    "gpt-oss": _gpt_oss,
    "phi3": _phi3,
    "stablelm": _stablelm,
    "lfm2": _described,
    "gpt2": _gpt2,
    "bloom": _bloom,
}
