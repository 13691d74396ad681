"""An embedding model whose config still names the class that it was trained from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bitkiln.formats.reading.source import Model
from bitkiln.model import classes
from bitkiln.model.skeleton import CAUSAL
from bitkiln.records import tasks


def headless(source: Model, build: Callable[[dict[str, Any]], Model]) -> Model:
    """sentence-transformers builds the class without a head, so the output must suit that one."""
    skeleton = source.skeleton
    bare = classes.class_for(classes.BARE, skeleton.model_type)
    if bare in (None, skeleton.architecture) or skeleton.architecture.endswith("EncoderModel"):
        return source
    # GGUF and MLX know a decoder only with its head.
    if source.task is not tasks.EMBEDDING or (
        skeleton.kind == CAUSAL and not source.first_misfit()
    ):
        return source
    other = build(source.checkpoint.config | {"architectures": [bare]})
    note = (
        f"config.json names {skeleton.architecture}, but sentence-transformers loads the model "
        f"as {bare}. It is taken as that."
    )
    return source if other.first_misfit() else replace(other, notes=(*other.notes, note))
