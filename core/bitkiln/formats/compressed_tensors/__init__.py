"""compressed-tensors, the format that vLLM serves."""

from bitkiln.records.types import COMPRESSED, QuantType

_LOADS_IN = "vLLM, and transformers, which unpacks it to full size"
GROUP_SIZES = (32, 64, 128)
"""The group sizes that vLLM's Marlin kernels take."""


def _served(name: str, audience: str, group_sizes: tuple[int, ...] = ()) -> QuantType:
    return QuantType(
        name,
        COMPRESSED,
        audience,
        _LOADS_IN,
        True,
        (),
        group_sizes,
        splits_experts=True,
        mixes=True,
    )


TYPES = (
    _served("w4a16", "4-bit, for serving", GROUP_SIZES),
    _served("w8a16", "8-bit, for serving at almost no loss", GROUP_SIZES),
    _served("fp8", "8-bit, for fast serving on Ada or newer GPUs"),
    _served("nvfp4", "4-bit, for serving with finer scales"),
)
