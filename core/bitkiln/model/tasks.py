"""Which task a model is for, from its class and its sentence-transformers modules."""

import inspect
from collections.abc import Collection

from bitkiln.model.classes import class_for
from bitkiln.model.skeleton import CAUSAL, ENCODER_DECODER, SPEECH, VISION_LANGUAGE, Skeleton
from bitkiln.records import tasks
from bitkiln.records.tasks import Task

_BY_ENDING = {
    "ForTokenClassification": ("input_ids", tasks.TAGGING),
    "ForQuestionAnswering": ("input_ids", tasks.ANSWERS),
    "ForImageClassification": ("pixel_values", tasks.IMAGE_LABELS),
    "ForImageClassificationWithTeacher": ("pixel_values", tasks.IMAGE_LABELS),
    "VisionModel": ("pixel_values", tasks.IMAGE_EMBEDDING),
}
_BY_LOADER = {
    "AutoModelForMaskedLM": tasks.MASKED_WORDS,
    "AutoModelForSpeechSeq2Seq": tasks.TRANSCRIPTION,
    "AutoModelForCTC": tasks.CTC,
    "AutoModelForAudioClassification": tasks.AUDIO_LABELS,
}


def task_of(skeleton: Skeleton, modules: Collection[str]) -> Task | None:
    """`modules` are the kinds that modules.json lists. They outrank the class that was saved."""
    model = skeleton.module
    takes = inspect.signature(model.forward).parameters
    if "Pooling" in modules and "input_ids" in takes and "decoder_input_ids" not in takes:
        return tasks.EMBEDDING
    if skeleton.kind in (CAUSAL, ENCODER_DECODER):
        return tasks.TEXT
    if skeleton.kind == VISION_LANGUAGE:
        return tasks.VISION_LANGUAGE
    if skeleton.loader in _BY_LOADER or skeleton.kind == SPEECH:
        return _BY_LOADER.get(skeleton.loader)
    if skeleton.architecture.endswith("ForSequenceClassification") and "input_ids" in takes:
        return _classifier_task(skeleton)
    for ending, (needed, task) in _BY_ENDING.items():
        if skeleton.architecture.endswith(ending) and needed in takes:
            return task
    if skeleton.loader != "AutoModel" and not skeleton.architecture.endswith("EncoderModel"):
        return None
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
        return tasks.IMAGE_MATCHING
    if "decoder_input_ids" in takes or skeleton.config.sub_configs:
        return None
    bare = {"input_ids": tasks.EMBEDDING, "pixel_values": tasks.IMAGE_EMBEDDING}
    return bare.get(model.main_input_name)


def _classifier_task(skeleton: Skeleton) -> Task | None:
    config, family = skeleton.config, skeleton.model_type
    if config.num_labels == 1:
        decoder = class_for("CAUSAL_LM", family) and not class_for("MASKED_LM", family)
        return tasks.REWARD if decoder else tasks.RANKING
    if getattr(config, "problem_type", None) == "regression":
        return None
    entails = any(str(label).lower().startswith("entail") for label in config.id2label.values())
    return tasks.ENTAILMENT if entails else tasks.CLASSIFICATION
