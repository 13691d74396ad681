"""llama.cpp's tokenizer models: one class for each value of `tokenizer.ggml.model`."""

from bitkiln.formats.gguf.llama_cpp.tokenizers.base import TokenizerModel
from bitkiln.formats.gguf.llama_cpp.tokenizers.byte_level import ByteLevelBpe
from bitkiln.formats.gguf.llama_cpp.tokenizers.encoders import Unigram, WordPiece
from bitkiln.formats.gguf.llama_cpp.tokenizers.sentencepiece import Gemma4Bpe, SentencePieceBpe

MODELS: tuple[type[TokenizerModel], ...] = (
    ByteLevelBpe,
    Gemma4Bpe,
    SentencePieceBpe,
    WordPiece,
    Unigram,
)
"""A tokenizer is written as the first that fits it."""
