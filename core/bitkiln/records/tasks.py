"""What models are for. A task decides a model's inputs, its figures and its card's snippet."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Task:
    name: str
    reads: Literal["text", "passages", "pairs", "pictures", "audio"]
    gives: Literal["tokens", "vectors", "scores", "labels", "transcripts"]
    pipeline: str = ""
    """Its name in transformers, where a `pipeline` does it."""
    choice: str = "label"
    """What the model picks, for a task that gives labels."""


TEXT = Task("text", "text", "tokens")
VISION_LANGUAGE = Task("vision-language", "text", "tokens", "image-text-to-text")
EMBEDDING = Task("embedding", "passages", "vectors", "feature-extraction")
RANKING = Task("ranking", "pairs", "scores")
REWARD = Task("reward", "pairs", "scores", "text-classification")
CLASSIFICATION = Task("classification", "passages", "labels", "text-classification")
ENTAILMENT = Task("entailment", "pairs", "labels", "zero-shot-classification")
TAGGING = Task("tagging", "passages", "labels", "token-classification", "tag for a token")
MASKED_WORDS = Task("masked-words", "passages", "labels", "fill-mask", "word for a mask")
ANSWERS = Task("answers", "pairs", "labels", choice="start or end of an answer")
IMAGE_EMBEDDING = Task("image-embedding", "pictures", "vectors", "image-feature-extraction")
IMAGE_MATCHING = Task("image-matching", "pictures", "vectors", "zero-shot-image-classification")
IMAGE_LABELS = Task("image-classification", "pictures", "labels", "image-classification")
TRANSCRIPTION = Task("transcription", "audio", "transcripts", "automatic-speech-recognition")
CTC = Task("ctc", "audio", "transcripts", "automatic-speech-recognition")
AUDIO_LABELS = Task("audio-classification", "audio", "labels", "audio-classification")

TASKS = {task.name: task for task in list(globals().values()) if isinstance(task, Task)}
