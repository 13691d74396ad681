"""The quant types on offer, in the words that help a person choose."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantType:
    name: str
    family: str
    audience: str
    loads_in: str
    calibrates: bool = False


BITSANDBYTES = "bitsandbytes"
COMPRESSED = "compressed-tensors"
GGUF = "gguf"
DENSE = "dense"

_BNB = "transformers with bitsandbytes, and vLLM with vllm-bnb-plugin"
_VLLM = "vLLM, and transformers, which unpacks it to full size"
_DIFFUSERS = "diffusers, through GGUFQuantizationConfig"

TYPES = {
    kind.name: kind
    for kind in (
        QuantType("nf4", BITSANDBYTES, "4-bit, for QLoRA and small GPUs", _BNB, True),
        QuantType("fp4", BITSANDBYTES, "4-bit, for tools that ask for fp4", _BNB, True),
        QuantType("int8", BITSANDBYTES, "8-bit, for half the memory at little loss", _BNB),
        QuantType("w4a16", COMPRESSED, "4-bit, for serving", _VLLM, True),
        QuantType("w8a16", COMPRESSED, "8-bit, for serving at almost no loss", _VLLM),
        QuantType("fp8", COMPRESSED, "8-bit, for fast serving on Ada or newer GPUs", _VLLM),
        QuantType("nvfp4", COMPRESSED, "4-bit, for serving with finer scales", _VLLM, True),
        QuantType("q8_0", GGUF, "8.5-bit, for image models at almost no loss", _DIFFUSERS),
        QuantType("q5_1", GGUF, "6-bit, for image models", _DIFFUSERS),
        QuantType("q5_0", GGUF, "5.5-bit, for image models", _DIFFUSERS),
        QuantType("q4_1", GGUF, "5-bit, for image models on small GPUs", _DIFFUSERS),
        QuantType("q4_0", GGUF, "4.5-bit, the smallest for image models", _DIFFUSERS),
        QuantType(
            "none",
            DENSE,
            "no quantization: change the dtype, merge an adapter or restore a quant",
            "anything that loads the original",
        ),
    )
}


def type_names(*families: str) -> list[str]:
    return [kind.name for kind in TYPES.values() if kind.family in families]
