"""The vision towers that llama.cpp runs."""

from bitkiln.formats.gguf.llama_cpp.projectors import rotary, siglip
from bitkiln.formats.gguf.llama_cpp.projectors.base import Projector
from bitkiln.formats.reading.source import Model

PROJECTORS: tuple[type[Projector], ...] = (
    *(siglip.Idefics3, siglip.Gemma3, siglip.Lfm2),
    *(rotary.Pixtral, rotary.Qwen25, rotary.Qwen3, rotary.Gemma4),
)


def projector_of(source: Model) -> Projector | None:
    skeleton = source.skeleton
    sees = skeleton.language_model and getattr(skeleton.config, "vision_config", None)
    kinds = (kind for kind in PROJECTORS if sees and skeleton.model_type in kind.model_types)
    return next((kind(source) for kind in kinds), None)
