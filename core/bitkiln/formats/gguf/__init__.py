"""GGUF, for llama.cpp and for diffusers."""

import re
from dataclasses import replace

from bitkiln.records.types import GGUF, QuantType

LLAMA_CPP = "llama.cpp, on which Ollama and LM Studio are built"
DIFFUSERS = "diffusers, through GGUFQuantizationConfig"


def _for_llama_cpp(name: str, audience: str, *aliases: str) -> QuantType:
    return QuantType(name, GGUF, audience, LLAMA_CPP, calibrates=True, aliases=aliases, mixes=True)


_IN_PLAIN_BLOCKS = tuple(
    replace(_for_llama_cpp(*row), loads_in=f"{LLAMA_CPP}, or for an image model in diffusers")
    for row in (
        ("q8_0", "8.5-bit GGUF at almost no loss, for language and image models"),
        ("q5_1", "6-bit GGUF in plain blocks, for language and image models"),
        ("q5_0", "5.5-bit GGUF in plain blocks, for language and image models"),
        ("q4_1", "5-bit GGUF in plain blocks, for language and image models"),
        ("q4_0", "4.5-bit GGUF in plain blocks, for language and image models"),
    )
)

TYPES = (
    _for_llama_cpp("q4_k_m", "4-bit GGUF, the usual choice for llama.cpp and Ollama", "gguf"),
    _for_llama_cpp("q4_k_s", "4-bit GGUF, a little smaller"),
    _for_llama_cpp("q5_k_m", "5-bit GGUF, closer to the original"),
    _for_llama_cpp("q5_k_s", "5-bit GGUF, a little smaller"),
    _for_llama_cpp("q6_k", "6-bit GGUF, very close to the original"),
    _for_llama_cpp("iq4_xs", "the smallest 4-bit GGUF"),
    _for_llama_cpp("iq4_nl", "4.5-bit GGUF whose blocks fit narrow models too"),
    _for_llama_cpp("q3_k_l", "3-bit GGUF, the largest mix"),
    _for_llama_cpp("q3_k_m", "3-bit GGUF, when 4 bits do not fit"),
    _for_llama_cpp("q3_k_s", "3-bit GGUF, the smallest mix"),
    _for_llama_cpp("iq3_m", "3-bit GGUF in codebooks, the largest mix"),
    _for_llama_cpp("iq3_s", "3.4-bit GGUF in codebooks, closer than q3_k_s"),
    _for_llama_cpp("q2_k", "2.6-bit GGUF, at a clear loss"),
    *(
        replace(_for_llama_cpp(*row), needs_importance=True)
        for row in (
            ("iq3_xs", "3.3-bit GGUF in codebooks"),
            ("iq3_xxs", "3.1-bit GGUF in codebooks"),
            ("q2_k_s", "2.6-bit GGUF, the smallest K-quant"),
            ("iq2_m", "2.7-bit GGUF in codebooks, for large models"),
            ("iq2_s", "2.5-bit GGUF in codebooks, for large models"),
            ("iq2_xs", "2.3-bit GGUF in codebooks, for large models"),
            ("iq2_xxs", "2.1-bit GGUF in codebooks, for large models"),
            ("iq1_m", "1.75-bit GGUF, only for very large models"),
            ("iq1_s", "the smallest GGUF, only for very large models"),
        )
    ),
    *_IN_PLAIN_BLOCKS,
    QuantType("gguf_f16", GGUF, "GGUF in fp16, not quantized", LLAMA_CPP),
    QuantType("gguf_bf16", GGUF, "GGUF in bf16, not quantized", LLAMA_CPP),
)
FOR_IMAGES = tuple(
    kind
    for kind in TYPES
    if re.fullmatch(r"q\d_(k(_[sml])?|\d)|iq4_..", kind.name) and not kind.needs_importance
)
"""Those that diffusers and ComfyUI read. The source decides which file is written."""
