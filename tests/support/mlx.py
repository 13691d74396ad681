"""The real mlx-lm, as the judge of MLX outputs."""

from unittest.mock import patch

import numpy as np
import torch

from support import tiny
from support.tools import missing

_IDS = torch.randint(4, 256, (1, 12), generator=torch.Generator().manual_seed(1))
_D = tiny.DECODER
_HYBRID = _D | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_HYBRID_MOE = _HYBRID | tiny.EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
ARCHITECTURES = {
    "granitemoe": ("GraniteMoeForCausalLM", _D | {"num_local_experts": 3, "logits_scaling": 2.0}),
    "ministral3": ("Ministral3ForCausalLM", _D),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {"text_config": _D | {"model_type": "mistral"}, "vision_config": tiny.TOWER},
    ),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _HYBRID),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", _HYBRID_MOE),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": _HYBRID, "vision_config": _VISION, "tie_word_embeddings": True},
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": _HYBRID_MOE, "vision_config": _VISION},
    ),
}


def libraries():
    try:
        import mlx.core
        import mlx_lm
    except ImportError:
        missing("mlx-lm", "Install it with: pip install 'mlx[cpu]' mlx-lm")
    return mlx.core, mlx_lm


def save(folder, name, **changes):
    """As `tiny.save`, with the architectures above too."""
    if name not in ARCHITECTURES:
        return tiny.save(folder, name, **changes)
    with patch.dict(tiny.ARCHITECTURES, ARCHITECTURES):
        return tiny.save(folder, name, **changes)


def as_torch(array):
    mx, _ = libraries()
    return torch.from_numpy(np.array(array.astype(mx.float32)))


def logits(folder, wide=True):
    """mlx-lm's. With `wide` it computes in fp32, which leaves no rounding to hide a fault in."""
    mx, mlx_lm = libraries()
    model, _ = mlx_lm.load(str(folder))
    if wide:
        model.set_dtype(mx.float32)
    return model_logits(model)


def model_logits(model):
    return as_torch(model(libraries()[0].array(_IDS.numpy())))


@torch.no_grad()
def torch_logits(model):
    return model(input_ids=_IDS).logits.float()
