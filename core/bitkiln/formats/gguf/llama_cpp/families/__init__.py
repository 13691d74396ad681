"""The families of models that llama.cpp and transformers both run."""

from bitkiln.formats.gguf.llama_cpp.families import gemma, gpt, llama, qwen
from bitkiln.formats.gguf.llama_cpp.families.base import Family
from bitkiln.model.skeleton import CAUSAL, VISION_LANGUAGE, Skeleton

FAMILIES: dict[str, type[Family]] = {
    "bloom": gpt.Bloom,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "gemma4_text": gemma.Gemma4,
    "gpt2": gpt.Gpt2,
    "gpt_oss": gpt.GptOss,
    "granite": llama.Granite,
    "granitemoe": llama.GraniteMoe,
    "lfm2": llama.Lfm2,
    "llama": llama.Llama,
    "mistral": llama.Llama,
    "phi3": llama.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen2_moe": qwen.Qwen2Moe,
    "qwen3": qwen.Qwen3,
    "qwen3_5_moe_text": qwen.Qwen35Moe,
    "qwen3_5_text": qwen.Qwen35,
    "qwen3_moe": qwen.Qwen3Moe,
    "smollm3": llama.SmolLm3,
    "stablelm": llama.StableLm,
}
"""By the `model_type` of the text model."""

# On text alone, these run their text model unchanged. Others, such as PaliGemma, do not.
_WRAPPERS = (
    *("gemma3", "gemma4", "idefics3", "internvl", "lfm2_vl", "llava", "llava_onevision"),
    *("mistral3", "qwen3_5", "qwen3_5_moe", "smolvlm"),
)


def family_of(skeleton: Skeleton) -> Family | None:
    wrapped = skeleton.kind == VISION_LANGUAGE and skeleton.model_type in _WRAPPERS
    causal = skeleton.kind == CAUSAL and not skeleton.language_model
    if skeleton.remote or not (causal or wrapped):
        return None
    family = FAMILIES.get(skeleton.config.get_text_config(decoder=True).model_type)
    return family(skeleton) if family else None
