"""MLX, the format that mlx-lm runs on a Mac."""

from bitkiln.records.types import MLX, QuantType

GROUP_SIZES = (32, 64, 128)
DEFAULT_GROUP_SIZE = 64
_AUDIENCES = {
    4: "the usual choice",
    2: "only for very large models",
    3: "small, and best calibrated",
    5: "closer than 4 bits",
    6: "close to the original",
    8: "at almost no loss",
}
BITS = {f"mlx{bits}": bits for bits in sorted(_AUDIENCES)}

TYPES = tuple(
    QuantType(
        name,
        MLX,
        f"{bits}-bit for a Mac, {_AUDIENCES[bits]}",
        "mlx-lm",
        calibrates=True,
        aliases=(MLX,) if bits == 4 else (),
        group_sizes=GROUP_SIZES,
    )
    for name, bits in BITS.items()
)
