"""Which models can be run on text one block at a time."""

from bitkiln.model.skeleton import CAUSAL, ENCODER_DECODER, SPEECH, VISION_LANGUAGE, Skeleton

# For each of these a test holds the walk equal to the stock forward pass.
TESTED = frozenset(
    {
        *("bart", "bert", "bloom", "cohere", "deepseek_v3", "gemma", "gemma2", "gemma3"),
        *("gemma3_text", "gemma3n_text", "glm4_moe", "gpt2", "gpt_neox", "granite", "idefics3"),
        *("llama", "llava", "mistral", "mixtral", "olmo2", "olmo3", "olmoe", "opt", "phi", "phi3"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2", "t5"),
        *("gemma4", "gemma4_text", "gpt_oss", "granitemoe", "lfm2", "qwen3_5", "qwen3_5_moe_text"),
        *("qwen3_5_text", "stablelm"),
    }
)
PREDICT_TEXT = (CAUSAL, ENCODER_DECODER, VISION_LANGUAGE)
_WRONG = {
    "rwkv": "it rescales all its blocks' weights as it starts",
    "zamba": "its blocks share weights",
    "zamba2": "its blocks share weights",
    "albert": "it runs one block many times",
    "mllama": "text alone skips its cross-attention blocks",
}


def obstacle(skeleton: Skeleton) -> str | None:
    """Why the walk cannot run this model on text, or None."""
    if reason := _WRONG.get(skeleton.model_type):
        return reason
    needs_more = skeleton.config.sub_configs and not predicts_text(skeleton)
    if skeleton.kind == SPEECH or skeleton.module.main_input_name != "input_ids" or needs_more:
        return "it does not run on text alone"
    return None if skeleton.stacks else "it has no repeated blocks"


def predicts_text(skeleton: Skeleton) -> bool:
    return skeleton.kind in PREDICT_TEXT


def untested_note(skeleton: Skeleton) -> list[str]:
    if skeleton.model_type in TESTED and not skeleton.remote:
        return []
    return [
        f"Running {skeleton.model_type} one block at a time is untested, so treat its calibration "
        "and its figures with care."
    ]
