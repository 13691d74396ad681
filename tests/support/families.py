"""A tiny model of every family that is written for llama.cpp, with its awkward settings."""

import copy
import json

import torch
import transformers as tf
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import adapters, tiny

BASE = tiny.DECODER | {"num_attention_heads": 4, "head_dim": 16}
TIED = {"tie_word_embeddings": True}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TRAINED = {"original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 2.0, 3.0, 4.0],
    "long_factor": [5.0, 6.0, 7.0, 8.0],
}
GRANITE = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
QWEN35 = BASE | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
GEMMA4 = BASE | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 8,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "hidden_size_per_layer_input": 32,
    "initializer_range": 0.04,
}


def rope(theta=1e4, **parameters):
    return {"rope_parameters": {"rope_theta": theta, **parameters}}


SIGMOID = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "n_group": 4,
    "topk_group": 2,
}
LATENT = tiny.DECODER | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "kv_lora_rank": 32,
    "q_lora_rank": 96,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
YARN = {"rope_type": "yarn", "factor": 4.0, **TRAINED}
MSCALED = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
EVERY_FOURTH = {"num_hidden_layers": 4, "sliding_window": 8}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
HYBRID = BASE | GRANITE | TIED | MAMBA | {"layer_types": ["linear_attention", "full_attention"]}
NEMOTRON = {key: value for key, value in BASE.items() if key != "num_hidden_layers"} | {
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
}

MODELS = {
    "llama": ("Llama", BASE | {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama3": ("Llama", BASE | TIED | rope(**LLAMA3, original_max_position_embeddings=32)),
    "mistral": ("Mistral", BASE | rope(rope_type="linear", factor=4.0)),
    "smollm3": ("SmolLM3", BASE | {"num_hidden_layers": 4}),
    "granite": ("Granite", BASE | GRANITE),
    "granitemoe": ("GraniteMoe", BASE | GRANITE | TIED | {"num_local_experts": 8}),
    "phi3": ("Phi3", BASE | TRAINED | rope(**LONGROPE)),
    "stablelm": ("StableLm", BASE | TIED | {"use_qkv_bias": True}),
    "stablelm_12b": ("StableLm", BASE | {"qk_layernorm": True, "use_parallel_residual": True}),
    "lfm2": ("Lfm2", BASE | TIED | {"layer_types": ["conv", "full_attention"]}),
    "qwen2": ("Qwen2", BASE | rope(rope_type="yarn", factor=4.0, **TRAINED)),
    "qwen3": ("Qwen3", BASE | TIED | {"head_dim": 32}),
    "qwen2_moe": ("Qwen2Moe", BASE | ROUTED | {"shared_expert_intermediate_size": 64}),
    "qwen3_moe": ("Qwen3Moe", BASE | ROUTED | {"norm_topk_prob": True, "num_experts": 12}),
    "qwen3_5": ("Qwen3_5", QWEN35),
    "qwen3_5_moe": ("Qwen3_5Moe", QWEN35 | ROUTED | {"shared_expert_intermediate_size": 64}),
    "gemma2": ("Gemma2", BASE | TIED | tiny.SLIDING | {"query_pre_attn_scalar": 4}),
    "gemma3": ("Gemma3", BASE | TIED | tiny.SLIDING | {"query_pre_attn_scalar": 16}),
    "gemma4": (
        "Gemma4",
        GEMMA4 | TIED | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "Gemma4",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"final_logit_softcapping": 2.0},
    ),
    "gpt_oss": (
        "GptOss",
        BASE
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
        | {"intermediate_size": 64, "max_position_embeddings": 131072},
    ),
    "mixtral": ("Mixtral", BASE | {"num_local_experts": 8}),
    "ministral3": (
        "Ministral3",
        BASE
        | {"max_position_embeddings": 1024}
        | rope(**MSCALED, beta_fast=16.0, beta_slow=1.0, llama_4_scaling_beta=0.1),
    ),
    "llama4": (
        "Llama4",
        BASE
        | {"num_hidden_layers": 4, "num_local_experts": 4, "interleave_moe_layer_step": 2}
        | {"intermediate_size": 32, "intermediate_size_mlp": 128}
        | rope(**LLAMA3, original_max_position_embeddings=32),
    ),
    "olmo2": ("Olmo2", BASE),
    "olmo3": (
        "Olmo3",
        BASE
        | EVERY_FOURTH
        | {
            "rope_parameters": {
                "full_attention": YARN | {"rope_theta": 5e5},
                "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
            }
        },
    ),
    "cohere": ("Cohere", BASE | TIED),
    "cohere2": ("Cohere2", BASE | TIED | EVERY_FOURTH),
    "glm4": ("Glm4", BASE),
    "glm4_moe": ("Glm4Moe", BASE | SIGMOID | {"attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("Glm4MoeLite", LATENT | SIGMOID | {"n_group": 1, "topk_group": 1}),
    "deepseek_v3": (
        "DeepseekV3",
        LATENT | SIGMOID | {"first_k_dense_replace": 1} | rope(**MSCALED),
    ),
    "minimax_m2": (
        "MiniMaxM2",
        BASE
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 32}
        | rope(partial_rotary_factor=0.5),
    ),
    "qwen3_next": ("Qwen3Next", QWEN35 | ROUTED | {"shared_expert_intermediate_size": 64}),
    "granite_hybrid": (
        "GraniteMoeHybrid",
        HYBRID | {"num_local_experts": 0, "shared_intermediate_size": 96},
    ),
    "granite_hybrid_moe": (
        "GraniteMoeHybrid",
        HYBRID
        | {"num_local_experts": 8, "shared_intermediate_size": 96}
        | {"position_embedding_type": "rope"},
    ),
    "nemotron_h": (
        "NemotronH",
        NEMOTRON | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]},
    ),
    "nemotron_h_moe": (
        "NemotronH",
        NEMOTRON
        | SIGMOID
        | {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}
        | {"n_group": 1, "topk_group": 1, "moe_shared_expert_intermediate_size": 64},
    ),
    "gemma4_unified": (
        "Gemma4Unified",
        {key: value for key, value in GEMMA4.items() if "per_layer" not in key}
        | TIED
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt2": ("GPT2LMHeadModel", tiny.GPT | {"initializer_range": 0.06}),
    "bloom": ("Bloom", tiny.CAUSAL["bloom"][1] | {"initializer_range": 0.06}),
    "llava": tiny.OTHER_TEXT["llava"],
    "gemma3_vision": tiny.OTHER_TEXT["gemma3_vision"],
}


def build(name, **changes):
    """In fp32, with values that fp16 and bf16 both hold."""
    stem, settings = MODELS[name]
    model_class = getattr(tf, f"{stem}ForCausalLM", None) or getattr(tf, stem)
    torch.manual_seed(0)
    return varied(model_class(model_class.config_class(**copy.deepcopy(settings | changes))), name)


def varied(model, name):
    for path, tensor in model.state_dict().items():
        # Norms, biases, scales and some routers start out constant, which would hide a lost one.
        if tensor.ndim <= 1 or tensor.std() == 0:
            tensor += (1 if path.endswith("sinks") else 0.1) * torch.randn_like(tensor)
        if name.startswith("gemma4") and "k_norm" in path:
            # Gemma 4 has no other scale on its attention, which would see only one token.
            tensor /= 4
        tensor.copy_(tensor.bfloat16().half())
    return model.eval().requires_grad_(False)


def save(folder, name, tokenizer=None, **changes):
    """Write a checkpoint into `folder`, and return its model."""
    model = build(name, **changes)
    model.save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return model


def multimodal(name, wrapper=None):
    """The family's text model inside a wrapper, by default its own."""
    text = build(name)
    tower = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2}
    tower |= {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "out_hidden_size": 64,
        "position_embedding_size": 16,
    }
    model_class = getattr(tf, f"{wrapper or MODELS[name][0]}ForConditionalGeneration")
    tied = text.config.tie_word_embeddings
    config = model_class.config_class(
        text_config=text.config, vision_config=tower, tie_word_embeddings=tied
    )
    model = model_class(config).eval().requires_grad_(False)
    decoder = model.get_decoder()
    getattr(decoder, "model", decoder).load_state_dict(text.model.state_dict())
    model.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    return model


def save_in_mxfp4(folder, **changes):
    """gpt-oss as it is published. The model holds what transformers decodes of that."""
    model = save(folder, "gpt_oss", **changes)
    with adapters.editing_tensors(folder, "model.safetensors") as tensors:
        for key in [key for key, tensor in tensors.items() if tensor.ndim == 3]:
            experts, inputs, outputs = tensors.pop(key).shape
            shape = (experts, outputs, inputs // 32)
            blocks = tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16)).byte()
            scales = tensors[f"{key}_scales"] = torch.randint(120, 123, shape).byte()
            model.get_parameter(key).copy_(convert_moe_packed_tensors(blocks, scales))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    return model
