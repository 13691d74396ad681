"""What a text model's config says about its attention."""

from typing import Any


def even_head_size(config: Any) -> int:
    return int(config.hidden_size // config.num_attention_heads)


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or even_head_size(config))


def full_period(config: Any, usual: int = 1) -> int | None:
    """The n for which every nth block has full attention and no other has, if there is one."""
    full = [kind == "full_attention" for kind in config.layer_types]
    tried, places = (usual, *range(1, len(full) + 1)), range(1, len(full) + 1)
    return next((n for n in tried if full == [place % n == 0 for place in places]), None)


def sliding_window(config: Any) -> int | None:
    """The window, if some block has one that is shorter than the context."""
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return int(window) if window and slides and window < config.max_position_embeddings else None
