"""nf4, fp4 and int8, as transformers saves them with bitsandbytes."""

from bitkiln.records.types import BITSANDBYTES, QuantType

_LOADS_IN = "transformers with bitsandbytes, and vLLM with vllm-bnb-plugin"

TYPES = (
    QuantType("nf4", BITSANDBYTES, "4-bit, for QLoRA and small GPUs", _LOADS_IN, True, mixes=True),
    QuantType(
        "fp4", BITSANDBYTES, "4-bit, for tools that ask for fp4", _LOADS_IN, True, mixes=True
    ),
    QuantType(
        "int8", BITSANDBYTES, "8-bit, for half the memory at little loss", _LOADS_IN, mixes=True
    ),
)
