"""MLX, the format that mlx-lm runs on a Mac."""

from bitkiln.records.types import MLX, QuantType

GROUP_SIZES = (32, 64, 128)
DEFAULT_GROUP_SIZE = 64
PROMPT = "Why do kilns cool slowly?"
_AUDIENCES = {
    2: "only for very large models",
    3: "small, and best calibrated",
    4: "the usual choice",
    5: "closer than 4 bits",
    6: "close to the original",
    8: "at almost no loss",
}
BITS = {f"mlx{bits}": bits for bits in _AUDIENCES}

TYPES = tuple(
    QuantType(
        name,
        MLX,
        f"{bits}-bit for a Mac, {_AUDIENCES[bits]}",
        "mlx-lm",
        calibrates=True,
        aliases=(MLX,) if bits == 4 else (),
        group_sizes=GROUP_SIZES,
        pipeline_tag="text-generation",
        mixes=True,
    )
    for name, bits in BITS.items()
)
