"""Which models can be run on text one block at a time."""

from bitkiln.model.skeleton import CAUSAL, ENCODER_DECODER, SPEECH, VISION_LANGUAGE, Skeleton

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
