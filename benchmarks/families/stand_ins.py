"""A random model of each family: its config class's defaults, shrunk as a plan shrinks them."""

import json
from dataclasses import dataclass, field

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from bitkiln.model.classes import class_for
from bitkiln.model.skeleton import Skeleton
from bitkiln.planning.rehearsal.shrink import shrink
from bitkiln.planning.rehearsal.trials import random_model


@dataclass
class Family:
    name: str
    model_type: str
    text: dict = field(default_factory=dict)
    """Settings of the text model that differ from the defaults."""
    published: dict = field(default_factory=dict)
    """What the maker's config.json has and vLLM reads, though transformers does not."""
    restored: dict = field(default_factory=dict)
    """Settings that shrinking changes, and that a runtime needs as they were."""
    towers: dict = field(default_factory=dict)
    outer: dict = field(default_factory=dict)
    """Settings outside the text model that differ from the defaults."""
    task: str | None = None
    renamed: dict = field(default_factory=dict)
    """Parts of keys that the maker's files spell otherwise than `save_pretrained`."""


NO_AUX = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
MAMBA = {"layer_types": ["mamba", "attention"] * 16}
CHUNKS = {"attention_chunk_size": 8192, "floor_scale": 8192}
SEES = {"vision_config": {}}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
GEMMA_EXPERTS |= {"moe_intermediate_size": 704, "hidden_size_per_layer_input": 0}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 16}
LFM2 = {"conv_dim": "hidden_size", "block_dim": "hidden_size"}
ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}

FAMILIES = [
    Family("Llama 2, 3", "llama"),
    Family("Llama 4", "llama4", restored=CHUNKS),
    Family("Llama 4 (text)", "llama4_text", restored=CHUNKS),
    Family("Mistral", "mistral"),
    Family("Mistral Small 3", "mistral3"),
    Family("Ministral 3", "ministral3"),
    Family("Mixtral", "mixtral"),
    Family("Qwen2, 2.5", "qwen2"),
    Family("Qwen2 MoE", "qwen2_moe"),
    Family("Qwen2.5-VL", "qwen2_5_vl", {"rope_parameters": ROPE}),
    Family("Qwen3", "qwen3"),
    Family("Qwen3 MoE", "qwen3_moe", {"norm_topk_prob": True}),
    Family("Qwen3-Next", "qwen3_next"),
    Family("Qwen3-VL", "qwen3_vl"),
    Family(
        "Qwen3-VL MoE", "qwen3_vl_moe", {"moe_intermediate_size": 128}, {"norm_topk_prob": True}
    ),
    Family("Qwen3-Embedding", "qwen3", task=""),
    Family("Qwen3.5", "qwen3_5"),
    Family("Qwen3.5 MoE", "qwen3_5_moe"),
    Family("Qwen3.5 (text)", "qwen3_5_text"),
    Family("Qwen3.5 MoE (text)", "qwen3_5_moe_text"),
    Family("Qwen4", "qwen4"),
    Family("Gemma 2", "gemma2"),
    Family("Gemma 3", "gemma3", renamed={"vision_tower.": "vision_tower.vision_model."}),
    Family("Gemma 3 (text)", "gemma3_text"),
    Family("Gemma 3n (text)", "gemma3n_text", {"num_hidden_layers": 10, "num_kv_shared_layers": 5}),
    Family("Gemma 4", "gemma4", towers=SEES),
    Family("Gemma 4 (text)", "gemma4_text"),
    Family("Gemma 4 unified", "gemma4_unified", towers=SEES),
    Family("Gemma 4 MoE", "gemma4", GEMMA_EXPERTS, towers=SEES),
    Family("Gemma 4 MoE (text)", "gemma4_text", GEMMA_EXPERTS),
    Family("EmbeddingGemma", "gemma3_text", {"use_bidirectional_attention": True}, task=""),
    Family("EmbeddingGemma 2", "embedding_gemma2", task=""),
    Family("gpt-oss", "gpt_oss"),
    Family("DeepSeek V2", "deepseek_v2", {"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1}),
    Family("DeepSeek V3, Kimi K2", "deepseek_v3", published=NO_AUX),
    Family("DeepSeek V3.2", "deepseek_v32", published=NO_AUX),
    Family("DeepSeek V4", "deepseek_v4"),
    Family("Kimi Linear", "kimi_linear"),
    Family("Kimi K2.5", "kimi_k25", published=NO_AUX, outer={"tie_word_embeddings": False}),
    Family("GLM-4.5, 4.6", "glm4_moe", {"head_dim": 128}, {"head_dim": "head_dim"}),
    Family("GLM-5", "glm_moe_dsa", published=NO_AUX),
    Family("GLM-4", "glm4"),
    Family("GLM-4.7-Flash", "glm4_moe_lite", published=NO_AUX | {"first_k_dense_replace": 1}),
    Family(
        "MiniMax-M2",
        "minimax_m2",
        published={"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    ),
    Family("Nemotron-H", "nemotron_h", {"layers_block_type": ["mamba", "attention", "mlp"]}),
    Family("Nemotron 3", "nemotron_h", {"layers_block_type": ["mamba", "attention", "moe"]}),
    Family("Granite 3", "granite"),
    Family("Granite 3 MoE", "granitemoe"),
    Family("Granite MoE (shared)", "granitemoeshared", {"shared_intermediate_size": 1024}),
    Family("Granite 4 H", "granitemoehybrid", MAMBA | {"num_local_experts": 0}),
    Family("Granite 4 H MoE", "granitemoehybrid", MAMBA),
    Family("Falcon-H1", "falcon_h1"),
    Family("LFM2", "lfm2", CONVOLUTIONS, LFM2),
    Family("LFM2 MoE", "lfm2_moe", CONVOLUTIONS),
    Family("ERNIE 4.5 MoE", "ernie4_5_moe"),
    Family("Hunyuan MoE", "hunyuan_v1_moe", {"num_experts": 64, "head_dim": 128}),
    Family("EXAONE MoE", "exaone_moe"),
    Family("Seed-OSS", "seed_oss"),
    Family("Phi-3, 4", "phi3"),
    Family("OLMo 3", "olmo3"),
    Family("OLMoE", "olmoe"),
    Family("SmolLM3", "smollm3"),
    Family("Command R", "cohere"),
    Family("GPT-2", "gpt2"),
    Family("GPT-NeoX, Pythia", "gpt_neox"),
    Family("BERT", "bert", task=""),
    Family("ModernBERT", "modernbert", task=""),
]


def full_config(family):
    kind = tf.CONFIG_MAPPING[family.model_type]
    settings = {"text_config": family.text} if "text_config" in kind.sub_configs else family.text
    config = kind(**(settings if family.text else {}), **family.towers, **family.outer)
    tasks = ["IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"] if family.task is None else [family.task]
    name = next(filter(None, (class_for(task, family.model_type) for task in tasks)))
    return json.loads(config.to_json_string(use_diff=False)) | {"architectures": [name]}


def save(family, folder, fused=False):
    """`fused` keeps each layer's experts in one tensor, where `save_pretrained` would not."""
    model = random_model(shrink(Skeleton(full_config(family))), "F32").to(torch.bfloat16)
    model.save_pretrained(folder, save_original_format=not fused)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    text = config.get("text_config", config)
    text |= family.restored
    text |= {key: text.get(value, value) for key, value in family.published.items()}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    letters = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tf.PreTrainedTokenizerFast(tokenizer_object=backend, **specials).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for old, new in family.renamed.items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    if family.renamed:
        save_file({k: t.clone() for k, t in tensors.items()}, folder / "model.safetensors")
    return folder
