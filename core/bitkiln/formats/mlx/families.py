"""The models that mlx-lm has, and where each departs from transformers."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

_ROPES = ("default", "linear", "llama3", "yarn")
_SILU = {"hidden_act": ("silu", "swish")}
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu")
_UNBIASED = {"attention_bias": (False,)}
_TIED = {"tie_word_embeddings": (True,)}
# JSON has no infinity.
_UNLIMITED = [0.0, 1e30]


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
    stack: str = "switch_mlp"
    """The module, within `experts`, that holds the stacked matrices."""
    plus_one: bool = False
    """Whether it stores its norms plus one, once its convolutions are in MLX's layout."""
    dense: tuple[str, ...] = ()
    """The ends of the layers that it does not load quantized as they are."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Parts of transformers' paths, with what mlx-lm calls them."""
    fused: str = ""
    """The end of the key that holds both gate and up, where mlx-lm has two."""
    alternates: bool = False
    """Whether gate and up rows take turns in that tensor."""
    further: Callable[[Any], dict[str, Any]] = lambda config: {}
    """Settings that mlx-lm needs and transformers does not state, from the config."""

    def renamed(self, name: str, back: bool = False) -> str:
        for pair in self.renames.items():
            old, new = pair[::-1] if back else pair
            name = re.sub(rf"\b{re.escape(old)}\b", new, name)
        return name


def _gemma4(config: Any) -> dict[str, Any]:
    full, local = (
        config.per_layer_config[config.layer_types.index(f"{kind}_attention")]
        for kind in ("full", "sliding")
    )
    return {
        "hidden_size_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
        "head_dim": local.head_dim,
        "global_head_dim": full.head_dim,
        "num_key_value_heads": local.num_key_value_heads,
        "num_global_key_value_heads": full.num_key_value_heads,
    }


def _minimax(config: Any) -> dict[str, Any]:
    share = config.rope_parameters.get("partial_rotary_factor", 1)
    return {"rotary_dim": int(share * config.head_dim), "shared_intermediate_size": 0}


def _granite_hybrid(config: Any) -> dict[str, Any]:
    kinds = ["attention" if kind == "full_attention" else "mamba" for kind in config.layer_types]
    return {
        "layer_types": kinds,
        "position_embedding_type": config.position_embedding_type or "nope",
        "time_step_limit": _UNLIMITED,
    } | ({} if config.num_local_experts else {"intermediate_size": config.shared_intermediate_size})


def _nemotron(config: Any) -> dict[str, Any]:
    low, high = config.time_step_limit
    return {"time_step_limit": [low, min(high, _UNLIMITED[1])]}


_QWEN3_5 = ("default", "yarn")
_PLAIN = ("default",)
_UNTIED = {"tie_word_embeddings": (False,)}
_NUMBERED = ("w1", "w3", "w2")
_LINEAR: dict[str, Any] = {"ropes": _QWEN3_5, "period": "full_attention_interval", "plus_one": True}
_LATENT = Family(
    _SILU | _UNTIED | {"rope_interleave": (True,)},
    _QWEN3_5,
    experts="mlp",
    dense=("kv_b_proj", "mlp.gate"),
)
_GRANITE_EXPERTS: dict[str, Any] = {
    "experts": "block_sparse_moe",
    "fused": "block_sparse_moe.input_linear.weight",
}
_GRANITE_HYBRID = Family(
    _SILU | {"mamba_n_groups": (1,)}, _PLAIN, reads_head_dim=False, further=_granite_hybrid
)
_GEMMA4 = Family(
    {"hidden_activation": _GELU} | _UNBIASED,
    ("proportional",),
    slides=True,
    experts="experts",
    stack="switch_glu",
    further=_gemma4,
)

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
        projections=_NUMBERED,
    ),
    "granitemoe": Family(reads_head_dim=False, **_GRANITE_EXPERTS),
    "qwen3_5_text": Family(**_LINEAR, wrapper="qwen3_5"),
    "qwen3_5_moe_text": Family(**_LINEAR, experts="mlp", wrapper="qwen3_5_moe"),
    "qwen3_next": Family(**_LINEAR, experts="mlp"),
    "olmo2": Family(),
    "olmo3": Family(slides=True),
    "cohere": Family(_SILU | _TIED, _PLAIN, reads_head_dim=False),
    "cohere2": Family(_SILU | _TIED, _PLAIN, slides=True, period="sliding_window_pattern"),
    "glm4": Family(_SILU | _UNTIED, _PLAIN),
    "glm4_moe": Family(
        _SILU | _UNTIED,
        _PLAIN,
        experts="mlp",
        dense=("mlp.gate",),
        further=lambda config: {"rope_scaling": None},
    ),
    "glm4_moe_lite": _LATENT,
    "deepseek_v3": _LATENT,
    "minimax_m2": Family(
        ropes=_PLAIN, experts="block_sparse_moe", projections=_NUMBERED, further=_minimax
    ),
    "lfm2": Family(
        _TIED,
        _PLAIN,
        reads_head_dim=False,
        further=lambda config: {"block_dim": config.hidden_size},
    ),
    "granitemoehybrid": replace(_GRANITE_HYBRID, **_GRANITE_EXPERTS),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": replace(_GEMMA4, wrapper="gemma4_unified"),
    "gpt_oss": Family(
        _UNTIED | {"attention_bias": (True,), "swiglu_limit": (7.0,)},
        _QWEN3_5,
        slides=True,
        experts="mlp",
        stack="experts",
        renames={"down_proj_bias": "down_proj.bias"},
        fused="gate_up_proj.weight",
        alternates=True,
    ),
    "llama4_text": Family(
        _SILU | _UNTIED | {"num_experts_per_tok": (1,)},
        slides=True,
        experts="feed_forward",
        stack="experts",
        wrapper="llama4",
        further=lambda config: {"rope_scaling": None},
    ),
    "nemotron_h": Family(
        _UNTIED | {"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu", "swish")},
        experts="mixer",
        dense=("mixer.gate",),
        renames={
            "model": "backbone",
            "switch_mlp.up_proj": "switch_mlp.fc1",
            "switch_mlp.down_proj": "switch_mlp.fc2",
        },
        further=_nemotron,
    ),
}
_DENSE_GRANITE = replace(
    _GRANITE_HYBRID,
    renames={"shared_mlp.output_linear": "mlp.down_proj"},
    fused="shared_mlp.input_linear.weight",
)
TEXT_SIDES = {"llama4": "llama4_text", "kimi_k25": "deepseek_v3"}
"""Multimodal models whose towers are not written, with their text models."""
AS_PLAIN = {
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
"""Text models that, without pictures, are those of another family."""

PROJECTIONS = Family.projections
WRAPPED = "language_model."
"""What mlx-lm puts before the names of a multimodal model's text side."""
CONVOLUTION = "linear_attn.conv1d.weight"
PLUS_ONE = ("layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")


def family_of(model_type: str, experts: object) -> Family:
    """`experts` is the config's `num_local_experts`."""
    dense = model_type == "granitemoehybrid" and experts == 0
    return _DENSE_GRANITE if dense else FAMILIES[model_type]
