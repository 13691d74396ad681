"""The config.json that a trainer saved beside an adapter, merged into the base's."""

from collections.abc import Mapping
from typing import Any

from bitkiln.model.classes import declared, stock_class
from bitkiln.model.config import check_counts, without_redirects
from bitkiln.records.errors import BitkilnError

# How the model was loaded for training. The vocabulary's size follows from the saved tensors.
_NOT_TAKEN = frozenset(
    (
        *("dtype", "torch_dtype", "_pre_quantization_dtype", "use_cache", "pretraining_tp"),
        *("quantization_config", "compression_config", "gradient_checkpointing", "auto_map"),
        *("architectures", "transformers_version", "vocab_size"),
    )
)
_LABELS = ("id2label", "label2id", "num_labels", "_num_labels")


def trained_class(base: Mapping[str, Any], trained: Mapping[str, Any]) -> str | None:
    """The class that it names, unless that is only what it inherited from the base."""
    differs = declared(trained) != declared(base)
    return stock_class(declared(trained), str(base.get("model_type"))) if differs else None


def overlay(base: Mapping[str, Any], trained: Mapping[str, Any]) -> dict[str, Any]:
    check_counts(trained)
    kind, text = trained.get("model_type"), base.get("text_config")
    if kind in (None, base.get("model_type")):
        return _overlay(base, without_redirects(trained))
    if isinstance(text, dict) and kind == text.get("model_type"):
        return {**base, "text_config": _overlay(text, without_redirects(trained))}
    raise BitkilnError(
        f"The adapter's config.json is for the model type {str(kind)[:80]}, and the base is "
        f"{base.get('model_type')}. Give the base that it was trained on, or a copy of the "
        "adapter's folder without that file."
    )


def _overlay(base: Mapping[str, Any], trained: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    # Versions of transformers spell these settings differently, and a loader would mix the two.
    if any(name in trained for name in _LABELS):
        merged = {name: value for name, value in merged.items() if name not in _LABELS}
    if trained.get("rope_parameters"):
        merged.pop("rope_scaling", None)
        merged.pop("rope_theta", None)
    elif isinstance(rope := merged.get("rope_parameters"), dict):
        merged["rope_parameters"] = _rope(rope, trained)
        trained = {k: v for k, v in trained.items() if not k.startswith("rope_")}
    for name, value in trained.items():
        if name.endswith("_config") and isinstance(value, dict) and name not in _NOT_TAKEN:
            old = merged.get(name)
            merged[name] = _overlay(old, value) if isinstance(old, dict) else value
        elif name not in _NOT_TAKEN:
            merged[name] = value
    return merged


def _rope(rope: dict[str, Any], trained: Mapping[str, Any]) -> dict[str, Any]:
    """The base's `rope_parameters`, with what an older config keeps in two keys."""
    if isinstance(full := rope.get("full_attention"), dict):
        return rope | {"full_attention": _rope(full, trained)}
    if isinstance(scaling := trained.get("rope_scaling"), dict):
        kept = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        rope = kept | {"rope_type": scaling.get("type", "default")} | scaling
    return rope | ({"rope_theta": trained["rope_theta"]} if "rope_theta" in trained else {})


def drop_absent_tokens(config: dict[str, Any], base: Mapping[str, Any]) -> None:
    """A pad token that was added for training has no row unless the embedding was saved."""
    if isinstance(text := config.get("text_config"), dict):
        drop_absent_tokens(text, base.get("text_config") or {})
    pad, size = config.get("pad_token_id"), config.get("vocab_size")
    if isinstance(pad, int) and isinstance(size, int) and pad >= size:
        config["pad_token_id"] = base.get("pad_token_id")
