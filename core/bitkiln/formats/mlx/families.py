"""The models that mlx-lm has, and where each departs from transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_ROPES = ("default", "linear", "llama3", "yarn")
_SILU = {"hidden_act": ("silu", "swish")}
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu")
_UNBIASED = {"attention_bias": (False,)}
_TIED = {"tie_word_embeddings": (True,)}


@dataclass(frozen=True)
class Family:
    assumes: Mapping[str, tuple[object, ...]] = field(default_factory=lambda: _SILU)
    """Settings that mlx-lm does not read, each with the values that it assumes."""
    ropes: tuple[str, ...] = _ROPES
    reads_head_dim: bool = True
    """If not, it assumes the hidden size divided by the number of heads."""
    slides: bool = False
    """Whether it has sliding-window attention."""
    period: str = ""
    """Its setting for the interval of full-attention layers, if it does not read `layer_types`."""
    experts: str = ""
    """The module of a block that holds the experts and their router."""
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """What transformers' checkpoints call an expert's matrices."""
    wrapper: str = ""
    """The multimodal model type, if mlx-lm knows this model only inside that one."""


_QWEN3_5 = ("default", "yarn")

FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral3": Family(),
    "qwen2": Family(reads_head_dim=False),
    "qwen3": Family(_SILU | _UNBIASED),
    "smollm3": Family(slides=True),
    "granite": Family(reads_head_dim=False),
    "gemma": Family(
        {"hidden_act": _GELU, "use_bidirectional_attention": (False,)} | _UNBIASED | _TIED,
        ("default",),
    ),
    "gemma2": Family(
        {"hidden_activation": _GELU, "use_bidirectional_attention": (False,)} | _UNBIASED | _TIED,
        ("default",),
    ),
    "gemma3_text": Family(
        {
            "hidden_activation": _GELU,
            "use_bidirectional_attention": (False,),
            "final_logit_softcapping": (),
        }
        | _UNBIASED,
        slides=True,
        period="sliding_window_pattern",
    ),
    "phi": Family(
        {"hidden_act": _GELU, "qk_layernorm": (False,), "tie_word_embeddings": (False,)},
        ("default",),
        reads_head_dim=False,
    ),
    "phi3": Family(ropes=("default", "longrope"), reads_head_dim=False),
    "qwen3_moe": Family(_SILU | _UNBIASED, ("default",), experts="mlp"),
    "mixtral": Family(
        ropes=("default",),
        reads_head_dim=False,
        experts="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    ),
    "granitemoe": Family(reads_head_dim=False, experts="block_sparse_moe"),
    "qwen3_5_text": Family(ropes=_QWEN3_5, period="full_attention_interval", wrapper="qwen3_5"),
    "qwen3_5_moe_text": Family(
        ropes=_QWEN3_5, period="full_attention_interval", experts="mlp", wrapper="qwen3_5_moe"
    ),
}
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""Multimodal models whose text model works alone, each with its usual type."""

PROJECTIONS = Family.projections
WRAPPED = "language_model."
"""What mlx-lm puts before the names of a multimodal model's text side."""
CONVOLUTION = "linear_attn.conv1d.weight"
PLUS_ONE = ("layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")
"""Norms that a family with a wrapper stores plus one, once its convolutions are in MLX's layout."""
