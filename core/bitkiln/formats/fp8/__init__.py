"""FP8 in the layout that DeepSeek and Qwen publish."""

from bitkiln.records.types import FP8, QuantType

TYPES = (
    QuantType(
        "fp8_block",
        FP8,
        "8-bit in blocks of 128 x 128, as DeepSeek and Qwen publish",
        "vLLM and transformers",
        splits_experts=True,
    ),
)
