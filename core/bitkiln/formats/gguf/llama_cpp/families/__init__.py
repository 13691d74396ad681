"""The families of models that llama.cpp and transformers both run."""

from bitkiln.formats.gguf.llama_cpp.families import (
    bert,
    cohere,
    deepseek,
    gemma,
    gpt,
    llama,
    llama4,
    mamba,
    mistral,
    olmo,
    qwen,
)
from bitkiln.formats.gguf.llama_cpp.families.base import Family
from bitkiln.model.skeleton import CAUSAL, VISION_LANGUAGE, Skeleton

FAMILIES: tuple[type[Family], ...] = (
    *(llama.Llama, llama.SmolLm3, llama.Granite, llama.GraniteMoe, llama.Phi3, llama.StableLm),
    *(llama.Lfm2, llama4.Llama4, mistral.Mixtral, mistral.Ministral3, olmo.Olmo2, olmo.Olmo3),
    *(gemma.Gemma2, gemma.Gemma3, gemma.EmbeddingGemma, gemma.Gemma4),
    *(gpt.Gpt2, gpt.Bloom, gpt.GptOss, cohere.Cohere, cohere.Cohere2),
    *(qwen.Qwen2, qwen.Qwen2Moe, qwen.Qwen3, qwen.Qwen3Moe, qwen.Qwen35, qwen.Qwen35Moe),
    *(qwen.Qwen3Next, qwen.Qwen25Vl, qwen.Qwen3Vl, qwen.Qwen3VlMoe),
    *(deepseek.DeepseekV3, deepseek.Glm4, deepseek.Glm4Moe, deepseek.MiniMaxM2),
    *(mamba.GraniteHybrid, mamba.NemotronHMoe, mamba.NemotronH),
    *(bert.Bert, bert.Roberta, bert.DistilBert, bert.ModernBert),
)
"""Of those that suit a model, the last is taken."""

# On text alone, these run their text model unchanged. Others, such as PaliGemma, do not.
_WRAPPERS = (
    *("gemma3", "gemma4", "gemma4_unified", "idefics3", "internvl", "kimi_k25", "lfm2_vl"),
    *("llama4", "llava", "llava_onevision", "mistral3", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe"),
    *("qwen3_vl", "qwen3_vl_moe", "smolvlm"),
)


def family_of(skeleton: Skeleton) -> Family | None:
    text = skeleton.config.get_text_config(decoder=True)
    found = [f for f in FAMILIES if text.model_type in f.model_types and f.suits(text)]
    wrapped = skeleton.kind == VISION_LANGUAGE and skeleton.model_type in _WRAPPERS
    if skeleton.remote or not found or not (wrapped or text is skeleton.config):
        return None
    bare = skeleton.module.base_model is skeleton.module
    fits = wrapped or bare or skeleton.kind == CAUSAL or not found[-1].generates
    return found[-1](skeleton) if fits else None
