"""mlx-lm on a Mac."""

import shlex
from dataclasses import replace

from bitkiln.records.serving import Serving
from bitkiln.records.types import MLX
from bitkiln.runtimes.base import Runnable, Runtime


class Mlx(Runtime):
    name, label = "mlx", "MLX on a Mac"
    formats = (MLX,)
    ladder = ("mlx8", "mlx6", "mlx5", "mlx4", "mlx3", "mlx2")
    usual = ("mlx4",)
    settings = ("context",)

    def run_line(self, model: Runnable) -> str:
        given = shlex.quote(model.target) + model.context_flag("--max-kv-size")
        if model.sees:
            return f"mlx_vlm.generate --model {given} --image photo.jpg --prompt 'Describe this.'"
        return f"mlx_lm.generate --model {given} --prompt Hello"

    def reserved(self, serving: Serving) -> int:
        return super().reserved(replace(serving, mac=True))
