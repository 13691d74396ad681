"""mlx-lm on a Mac."""

import shlex

from bitkiln.records.types import MLX
from bitkiln.runtimes.base import Runnable, Runtime


class Mlx(Runtime):
    name, label = "mlx", "MLX on a Mac"
    formats = (MLX,)
    ladder = ("mlx8", "mlx6", "mlx5", "mlx4", "mlx3", "mlx2")
    usual = ("mlx4",)

    def run_line(self, model: Runnable) -> str:
        return f"mlx_lm.generate --model {shlex.quote(model.target)} --prompt Hello"

    def reserved(self, device: int) -> int:
        """macOS keeps about a third of the memory from the GPU."""
        return max(super().reserved(device), device // 3)
