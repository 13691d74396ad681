"""Checks of the Triton kernels that need no GPU. Each runs in a process of its own.

Whether Triton interprets or compiles is fixed when it is imported.
"""

import json
import sys
from contextlib import ExitStack, suppress
from unittest import mock

import torch

from bitkiln.formats.compressed_tensors.codecs import IntegerGrid, Nvfp4Grid
from bitkiln.formats.gguf.codecs import CODECS
from bitkiln.formats.mlx.codecs import AffineGrid
from bitkiln.numerics import gpu, rounding
from bitkiln.numerics.grid import Grid
from bitkiln.numerics.solver.solve import Layer, solve_batch
from bitkiln.numerics.solver.statistics import Statistics


def four_bit(kind):
    def grid(weight):
        from bitkiln.formats.bitsandbytes.codecs import FourBitGrid

        return FourBitGrid(kind, 64, True, weight)

    return grid


GRIDS = {
    "nf4": four_bit("nf4"),
    "fp4": four_bit("fp4"),
    "int4": lambda weight: IntegerGrid(4, 128, torch.bfloat16),
    "int8": lambda weight: IntegerGrid(8, 128, torch.bfloat16),
    "nvfp4": lambda weight: Nvfp4Grid(weight.abs().max().item()),
    "41 levels by row": lambda weight: Grid(
        torch.arange(-20, 21).div(20).sinh(), 256, torch.float32
    ),
    **{f"mlx{n}": lambda _, n=n: AffineGrid(n, 64, torch.bfloat16) for n in (2, 3, 4, 5, 6, 8)},
    **{name: lambda weight, c=codec: c.grid(weight, None) for name, codec in CODECS.items()},
}


def error(name, device="cpu"):
    """The squared output error of two layers that are solved as one batch."""
    seeded, layers, seen = torch.Generator().manual_seed(0), [], []
    # On a fine grid, a last bit sends two solvers down different paths, so chance needs more rows.
    rows = 1000 if name in ("int8", "mlx5", "mlx6", "mlx8", "Q8_0") else 60
    for _ in range(2):
        mixing = torch.randn(256, 256, generator=seeded) * torch.logspace(0, -1.5, 256)[:, None]
        seen.append(inputs := (torch.randn(1024, 256, generator=seeded) @ mixing).to(device))
        weight = 0.05 * torch.randn(rows, 256, generator=seeded).to(device)
        weight[0], weight[1, ::2] = 0, 0
        weight[2], weight[3, :64] = 0.05 + 0.04 * weight[2], 0.05
        statistics = Statistics.empty(inputs, 256)
        statistics.add_inputs(inputs, inputs)
        layers.append(Layer([weight], [GRIDS[name](weight)], statistics))
    return sum(
        ((layer.grids[0].values(rounded) - layer.weights[0]) @ inputs.T).square().sum().item()
        for layer, (rounded,), inputs in zip(layers, solve_batch(layers), seen, strict=True)
    )


def as_on_a_gpu():
    """CPU tensors take the paths that CUDA's do."""
    stack = ExitStack()
    stack.enter_context(mock.patch.object(rounding, "fused", lambda tensor: False))
    stack.enter_context(mock.patch.object(gpu, "takes", lambda tensor: True))
    return stack


def interpreted(names):
    """By grid, the kernels' error as a share of the CPU solver's."""
    on_cpu = {name: error(name) for name in names}
    # The interpreter's time goes by the number of programs.
    with as_on_a_gpu(), mock.patch.object(gpu, "_VALUES_PER_PROGRAM", 1 << 17):
        return {name: error(name) / on_cpu[name] for name in names}


def compiled(names):
    """The shared memory of each kernel that these grids launch, for an H100 and for ZeroGPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from bitkiln.numerics.gpu import kernels

    found = {}

    def launch(name, programs, *arguments, **constants):
        for codes in (a for a in arguments if getattr(a, "dtype", None) == torch.uint8):
            codes.zero_()
        kernel = getattr(kernels, name)
        types = [*map(mangle_type, arguments), *["constexpr"] * len(constants)]
        source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
        for card in (90, 120):
            if (key := f"{name} {constants} sm_{card}") not in found:
                built = triton.compile(source, GPUTarget("cuda", card, 32))
                assert built.asm["cubin"]
                found[key] = built.metadata.shared

    with as_on_a_gpu(), mock.patch.object(gpu, "launch", launch):
        for name in names:
            with suppress(ArithmeticError):
                error(name)
    return found


if __name__ == "__main__":
    print(json.dumps({"interpreted": interpreted, "compiled": compiled}[sys.argv[1]](sys.argv[2:])))
