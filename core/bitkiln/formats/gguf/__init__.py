"""GGUF, for llama.cpp and for diffusers."""

from bitkiln.records.types import GGUF, QuantType

_LOADS_IN = "diffusers, through GGUFQuantizationConfig"

TYPES = (
    QuantType("q8_0", GGUF, "8.5-bit, for image models at almost no loss", _LOADS_IN),
    QuantType("q5_1", GGUF, "6-bit, for image models", _LOADS_IN),
    QuantType("q5_0", GGUF, "5.5-bit, for image models", _LOADS_IN),
    QuantType("q4_1", GGUF, "5-bit, for image models on small GPUs", _LOADS_IN),
    QuantType("q4_0", GGUF, "4.5-bit, the smallest for image models", _LOADS_IN),
)
