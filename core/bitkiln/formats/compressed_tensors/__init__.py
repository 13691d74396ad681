"""compressed-tensors, the format that vLLM serves."""

from bitkiln.records.types import COMPRESSED, QuantType

_LOADS_IN = "vLLM, and transformers, which unpacks it to full size"
GROUP_SIZES = (32, 64, 128)
"""Those that vLLM's Marlin kernels take."""

TYPES = (
    QuantType("w4a16", COMPRESSED, "4-bit, for serving", _LOADS_IN, True, (), GROUP_SIZES),
    QuantType(
        "w8a16",
        COMPRESSED,
        "8-bit, for serving at almost no loss",
        _LOADS_IN,
        True,
        (),
        GROUP_SIZES,
    ),
    QuantType("fp8", COMPRESSED, "8-bit, for fast serving on Ada or newer GPUs", _LOADS_IN),
    QuantType("nvfp4", COMPRESSED, "4-bit, for serving with finer scales", _LOADS_IN, True),
)
