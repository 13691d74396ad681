"""Small seeded models of many architectures, saved as real checkpoints."""

import copy

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 288
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
    **IDS,
}
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
SLIDING = {
    "sliding_window": 8,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = EXPERTS | {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
GPT = {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 2, **IDS}
BERT = {
    key: value for key, value in DECODER.items() if "key_value" not in key and key != "head_dim"
}
BART = {
    "vocab_size": VOCABULARY,
    "d_model": 64,
    "decoder_start_token_id": 1,
    "init_std": 0.06,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
    **IDS,
}
T5 = {
    "vocab_size": VOCABULARY,
    "d_model": 64,
    "d_ff": 128,
    "d_kv": 32,
    "num_layers": 2,
    "num_heads": 2,
    "feed_forward_proj": "gated-gelu",
    "decoder_start_token_id": 0,
    "eos_token_id": 2,
}


def _with_tower(text, **more):
    return {"text_config": DECODER | text, "vision_config": TOWER, "image_token_id": 3, **more}


CAUSAL = {
    "llama": ("LlamaForCausalLM", DECODER),
    "tied_llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 8}),
    "qwen2": ("Qwen2ForCausalLM", DECODER),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "gemma": ("GemmaForCausalLM", DECODER),
    "gemma2": ("Gemma2ForCausalLM", DECODER | SLIDING),
    "gemma3": ("Gemma3ForCausalLM", DECODER | SLIDING),
    "phi": ("PhiForCausalLM", DECODER),
    "phi3": ("Phi3ForCausalLM", DECODER),
    "olmo2": ("Olmo2ForCausalLM", DECODER),
    "olmo3": ("Olmo3ForCausalLM", DECODER | SLIDING),
    "granite": (
        "GraniteForCausalLM",
        DECODER | {"residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "cohere": ("CohereForCausalLM", DECODER),
    "smollm3": ("SmolLM3ForCausalLM", DECODER),
    "starcoder2": ("Starcoder2ForCausalLM", DECODER),
    "gpt_neox": ("GPTNeoXForCausalLM", BERT),
    "opt": ("OPTForCausalLM", BERT | {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    "bloom": (
        "BloomForCausalLM",
        {"vocab_size": VOCABULARY, "hidden_size": 64, "n_head": 2, **IDS},
    ),
    "gpt2": ("GPT2LMHeadModel", GPT),
    "gemma3n": (
        "Gemma3nForCausalLM",
        DECODER
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 8,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 32,
            "laurel_rank": 32,
            "activation_sparsity_pattern": [0.0] * 4,
        },
    ),
}
MIXTURES = {
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        DECODER | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    ),
    "qwen3_moe": ("Qwen3MoeForCausalLM", DECODER | EXPERTS | {"num_experts": 4}),
    "olmoe": ("OlmoeForCausalLM", DECODER | {"num_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DECODER | LATENT),
    "glm4_moe": ("Glm4MoeForCausalLM", DECODER | EXPERTS | {"n_routed_experts": 4}),
}
OTHER_TEXT = {
    "t5": ("T5ForConditionalGeneration", T5),
    "bart": ("BartForConditionalGeneration", BART),
    "llava": (
        "LlavaForConditionalGeneration",
        _with_tower({"model_type": "llama"}, image_seq_length=4),
    ),
    "gemma3_vision": (
        "Gemma3ForConditionalGeneration",
        _with_tower(SLIDING, mm_tokens_per_image=4),
    ),
    "idefics3": ("Idefics3ForConditionalGeneration", _with_tower({"model_type": "llama"})),
}
NO_TEXT_OUT = {
    "bert": ("BertModel", BERT),
    "bert_classifier": ("BertForSequenceClassification", BERT | {"num_labels": 3}),
    "llama_classifier": ("LlamaForSequenceClassification", DECODER | {"num_labels": 3}),
    "whisper": (
        "WhisperForConditionalGeneration",
        BART | {"num_mel_bins": 8, "max_source_positions": 16, "begin_suppress_tokens": None},
    ),
}
ARCHITECTURES = CAUSAL | MIXTURES | OTHER_TEXT | NO_TEXT_OUT


def tokenizer():
    """Byte-level, so that it takes any text."""
    names = ["<pad>", "<s>", "</s>", "<image>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE(vocab={name: n for n, name in enumerate(names)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    specials = dict(zip(("pad_token", "bos_token", "eos_token"), names, strict=False))
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **specials)


def build(name="llama", dtype=torch.bfloat16, seed=0, **changes):
    class_name, settings = ARCHITECTURES[name]
    model_class = getattr(tf, class_name)
    config = model_class.config_class(**copy.deepcopy(settings | changes))
    torch.manual_seed(seed)
    model = model_class(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        # Fresh norms and biases are all ones or zeros, which would hide a lost one.
        noise = 0.05 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
        parameter.data = (parameter.data + noise).to(dtype)
    return model


def save(folder, name="llama", shard_size="1GB", **changes):
    """Write a checkpoint with a tokenizer into `folder`, and return the folder."""
    build(name, **changes).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer().save_pretrained(folder)
    return folder


def inputs(model, length=24):
    """Seeded arguments for a forward pass."""
    seeded = torch.Generator().manual_seed(1)
    ids = torch.randint(4, 256, (2, length), generator=seeded)
    if model.config.model_type == "whisper":
        sound = torch.randn(2, 8, 32, generator=seeded).to(model.dtype)
        return {"input_features": sound, "decoder_input_ids": ids}
    if getattr(model.config, "is_encoder_decoder", False):
        return {"input_ids": ids, "decoder_input_ids": ids.flip(1)}
    return {"input_ids": ids}


@torch.no_grad()
def outputs(model):
    return model(**inputs(model))[0].float()


def distance(found, expected):
    """Relative L2 error."""
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()
