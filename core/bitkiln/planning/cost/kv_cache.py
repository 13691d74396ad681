"""The size of a model's KV cache, from its config or its GGUF metadata."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bitkiln.formats.reading.layer import positive, section
from bitkiln.records.errors import BitkilnError
from bitkiln.records.limits import limits
from bitkiln.runtimes import Load, Runtime

_VALUE_BYTES = 2
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config", "decoder")
_LAYERS = (
    *("decoder_layers", "num_decoder_layers", "num_hidden_layers", "n_layer", "n_layers"),
    "num_layers",
)
_HEADS = ("decoder_attention_heads", "num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
_HEAD_SIZE = ("attention_head_dim", "head_dim", "d_kv", "kv_channels")
_WIDTH = ("hidden_size", "n_embd", "d_model", "n_embed")
_RECURRENT = re.compile(r"(falcon_)?mamba2?|a?rwkv\w*|xlstm")
_GENERATES = re.compile("CausalLM|LMHead|Generation|Chat")
_STATE_ONLY = re.compile("linear|mamba|conv|recurrent|mlp|moe")
# Every nth layer sees the whole context, in families whose older files do not say so.
_FULL_EVERY = {
    **{"gemma2": 2, "gpt_oss": 2, "gpt-oss": 2, "cohere2": 4, "olmo2": 4, "exaone4": 4},
    **{"gemma3": 6, "gemma3_text": 6, "gemma3n": 5},
}


@dataclass(frozen=True)
class CacheLayer:
    values: int
    """Keys and values for each token."""
    window: int = 0


@dataclass(frozen=True)
class Cache:
    layers: tuple[CacheLayer, ...]
    trained_context: int = 0

    def bytes_for(self, context: int) -> int:
        tokens = (layer.values * min(context, layer.window or context) for layer in self.layers)
        return _VALUE_BYTES * sum(tokens)

    def notes(self, context: int) -> tuple[str, ...]:
        if not 0 < self.trained_context < context:
            return ()
        return (f"The model's config gives it a context of only {self.trained_context:,} tokens.",)


def cache_of_config(config: Mapping[str, Any]) -> Cache | None:
    """None for a model that generates no text, or whose config does not tell."""
    if config.get("architectures") and not _GENERATES.search(str(config["architectures"])):
        return None
    text = _text_config(config)
    if _RECURRENT.fullmatch(str(text.get("model_type"))):
        return Cache(())
    kinds = _layer_kinds(text)
    if not kinds or not _first(text, _HEADS) or not _first(text, _HEAD_SIZE + _WIDTH):
        return None
    # The last layers of some models reuse the cache of earlier ones.
    kinds = kinds[: len(kinds) - positive(text.get("num_kv_shared_layers"))]
    layers = (_layer(text, kind, n) for n, kind in enumerate(kinds) if not _STATE_ONLY.match(kind))
    return Cache(tuple(layers), _first(text, ("max_position_embeddings", "n_positions")))


def load_of(config: Mapping[str, Any], runtime: Runtime, context: int, *, slides: bool) -> Load:
    """In a runtime that applies the model's sliding window only if it `slides`."""
    if not (cache := cache_of_config(config)):
        return Load()
    text = _text_config(config)
    kind = str(text.get("model_type"))
    tokens = (runtime.cached_tokens(context, own.window * slides, kind) for own in cache.layers)
    values = sum(own.values * count for own, count in zip(cache.layers, tokens, strict=True))
    return Load(
        kv_cache=_VALUE_BYTES * values,
        context=context,
        width=_first(text, _WIDTH),
        vocabulary=positive(text.get("vocab_size")),
    )


def _first(config: Mapping[str, Any], names: tuple[str, ...]) -> int:
    return next((value for name in names if (value := positive(config.get(name)))), 0)


def _innermost(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in _NESTED:
        config = section(config, name) or config
    return config


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text = _innermost(config)
    if text is config or all(_first(text, n) for n in (_LAYERS, _HEADS, _KV_HEADS, _HEAD_SIZE)):
        return text
    # A nested config may be saved without the values that are its class's defaults.
    from bitkiln.model.config import load_config

    try:
        return _innermost(load_config(config, None)[0].to_dict())
    except BitkilnError:
        return text


def _layer_count(count: int) -> int:
    limits().check("max_layers", count, f"The model claims {count:,} layers")
    return count


def _layer_kinds(text: Mapping[str, Any]) -> list[str]:
    for name in ("layer_types", "layers_block_type"):
        if isinstance(listed := text.get(name), list):
            return [str(kind) for kind in listed[: _layer_count(len(listed))]]
    count = _layer_count(_first(text, _LAYERS))
    return [_layer_kind(text, index) for index in range(count)]


def _layer_kind(text: Mapping[str, Any], index: int) -> str:
    if not _attends(text, index):
        return "recurrent"
    if text.get("use_sliding_window") is False or index < positive(text.get("max_window_layers")):
        return "full"
    every = _first(text, ("sliding_window_pattern", "_sliding_window_pattern"))
    every = every or _FULL_EVERY.get(str(text.get("model_type")), 0)
    return "full" if every and (index + 1) % every == 0 else "sliding"


def _attends(text: Mapping[str, Any], index: int) -> bool:
    """Each hybrid family has its own way to say which layers have attention."""
    if isinstance(marks := text.get("hybrid_override_pattern"), str):
        return marks[index : index + 1] == "*"
    if isinstance(cycle := text.get("block_types"), list) and cycle:
        return bool(cycle[index % len(cycle)] == "attention")
    for name in ("attn_layer_indices", "full_attn_idxs"):
        if isinstance(text.get(name), list):
            return index in text[name]
    if period := positive(text.get("attn_layer_period")):
        return index % period == positive(text.get("attn_layer_offset"))
    return (index + 1) % (positive(text.get("full_attention_interval")) or 1) == 0


def _layer(text: Mapping[str, Any], kind: str, index: int) -> CacheLayer:
    overrides = section(text, "per_layer_config")
    own = next((key for key in overrides if str(key).lstrip("0") == str(index).lstrip("0")), "")
    text = {**text, **section(overrides, own)}
    window = 0
    if "sliding" in kind or "chunked" in kind:
        window = _first(text, ("sliding_window", "attention_chunk_size", "attention_window_size"))
    if latent := positive(text.get("kv_lora_rank")):
        return CacheLayer(latent + positive(text.get("qk_rope_head_dim")), window)
    heads = _first(text, _KV_HEADS) or _first(text, _HEADS)
    if text.get("multi_query") and not text.get("new_decoder_architecture"):
        heads = 1
    size = _first(text, _HEAD_SIZE) or _first(text, _WIDTH) // _first(text, _HEADS)
    if not window:
        size = positive(text.get("global_head_dim")) or size
        heads = positive(text.get("num_global_key_value_heads")) or heads
    return CacheLayer(heads * (size + (positive(text.get("v_head_dim")) or size)), window)


def cache_of_gguf(architecture: str, settings: Mapping[str, Any]) -> Cache | None:
    """`settings` is the architecture's metadata without its prefix."""
    if _RECURRENT.fullmatch(architecture):
        return Cache(())
    if settings.get("attention.causal") is False or "attention.head_count" not in settings:
        return None
    without = ("nextn_predict_layers", "attention.shared_kv_layers")
    count = _layer_count(positive(settings.get("block_count")))
    count -= sum(positive(settings.get(name)) for name in without)
    layers = (_gguf_layer(architecture, settings, n) for n in range(count) if _attends(settings, n))
    return Cache(tuple(layers), positive(settings.get("context_length")))


def _gguf_layer(architecture: str, settings: Mapping[str, Any], index: int) -> CacheLayer:
    def setting(name: str, default: int = 0) -> int:
        """Any of them may be a list, with an item for each layer."""
        value = settings.get(f"attention.{name}", default)
        return positive(value[index] if isinstance(value, list) and index < len(value) else value)

    marks = settings.get("attention.sliding_window_pattern")
    if isinstance(marks, list):
        sliding = any(marks[index : index + 1])
    else:
        every = positive(marks) or _FULL_EVERY.get(architecture, 0)
        sliding = not every or (index + 1) % every != 0
    window = setting("sliding_window") if sliding else 0
    if latent := setting("kv_lora_rank"):
        return CacheLayer(latent + positive(settings.get("rope.dimension_count")), window)
    heads = setting("head_count")
    size = positive(settings.get("embedding_length")) // max(heads, 1)
    sizes = [setting(name, size) for name in ("key_length", "value_length")]
    if window:
        sizes = [setting("key_length_swa", sizes[0]), setting("value_length_swa", sizes[1])]
    return CacheLayer(setting("head_count_kv", heads) * sum(sizes), window)
