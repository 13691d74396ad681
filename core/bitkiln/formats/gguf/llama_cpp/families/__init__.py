"""The families of models that llama.cpp and transformers both run."""

from bitkiln.formats.gguf.llama_cpp.families import gemma, gpt, llama, qwen
from bitkiln.formats.gguf.llama_cpp.families.base import Family
from bitkiln.model.skeleton import CAUSAL, VISION_LANGUAGE, Skeleton

FAMILIES: tuple[type[Family], ...] = (
    *(llama.Llama, llama.SmolLm3, llama.Granite, llama.GraniteMoe, llama.Phi3, llama.StableLm),
    *(llama.Lfm2, gemma.Gemma2, gemma.Gemma3, gemma.Gemma4, gpt.Gpt2, gpt.Bloom, gpt.GptOss),
    *(qwen.Qwen2, qwen.Qwen2Moe, qwen.Qwen3, qwen.Qwen3Moe, qwen.Qwen35, qwen.Qwen35Moe),
)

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
    text_type = skeleton.config.get_text_config(decoder=True).model_type
    return next((family(skeleton) for family in FAMILIES if text_type in family.model_types), None)
