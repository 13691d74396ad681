"""No codec and no method rounds any kind of row much worse than the runtime's own quantizer."""

from functools import cache, partial

import pytest
import torch

from bitkiln.formats.bitsandbytes.codecs import FourBit, Int8
from bitkiln.formats.compressed_tensors.codecs import Fp8, Integer, Nvfp4
from bitkiln.formats.fp8.write import _Block
from bitkiln.formats.gguf.codecs import CODECS
from bitkiln.formats.mlx import BITS
from bitkiln.formats.mlx.codecs import Affine
from bitkiln.numerics import rounding
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.numerics.solver.solve import solve
from bitkiln.numerics.solver.statistics import Statistics
from bitkiln.records.recipe import Recipe
from support import runtime_rounding as theirs

WIDTH = 256


@cache
def kinds_of_rows(rows):
    seeded = torch.Generator().manual_seed(0)

    def normal(width=WIDTH):
        return torch.randn(rows, width, generator=seeded)

    def by_group(values):
        return values.repeat_interleave(WIDTH // values.shape[1], 1)

    return {
        "normal": 0.05 * normal(),
        "heavy tails": 0.05 * normal() * normal().exp(),
        "all positive": 0.05 + 0.002 * normal(),
        "all negative": -0.05 + 0.002 * normal(),
        "positive and spread": 0.05 * normal().abs() + 0.02,
        "positive but one": (0.05 + 0.01 * normal()).index_fill(
            1, torch.arange(0, WIDTH, 16), -1e-3
        ),
        "groups of one sign": by_group(normal(8).sign()) * (0.05 + 0.002 * normal()),
        "constant": by_group(0.05 * normal(1)),
        "constant groups": by_group(0.05 * normal(8)),
        "two values": 0.05 * normal().sign(),
        "zeros and ones": (normal() > 0).float(),
        "zero": 0 * normal(),
        "mostly zero": 0.05 * normal() * (normal() > 1.5),
        "one outlier": (0.01 * normal()).index_fill(1, torch.tensor(70), 9),
        "small": 1e-4 * normal(),
        "tiny": 5e-7 * normal(),
        "huge": 2000 * normal(),
        "mixed groups": by_group(10 ** normal(8).clamp(-2, 2)) * 0.01 * normal(),
        "mixed rows": torch.logspace(-4, 1, rows)[:, None] * normal(),
    }


def codecs(dtype, solved):
    """Each with the runtime's own quantizer."""
    compressed = {
        "W4A16": Integer(4, 128, dtype),
        "W8A16": Integer(8, 128, dtype),
        "FP8_DYNAMIC": Fp8(dtype, solved),
        "NVFP4A16": Nvfp4(),
    }
    stock = [FourBit(Recipe(type=kind), 64, dtype) for kind in ("nf4", "fp4")]
    if not solved:
        compressed["FP8_BLOCK"] = _Block()
        stock.append(Int8())
    return [
        *((codec, partial(theirs.by_ggml, name)) for name, codec in CODECS.items()),
        *((Affine(bits, 64, dtype), partial(theirs.by_mlx, bits, 64)) for bits in BITS.values()),
        *((codec, partial(theirs.by_bitsandbytes, codec.name)) for codec in stock),
        *((c, partial(theirs.by_compressed_tensors, preset)) for preset, c in compressed.items()),
    ]


def inputs_for(method):
    seeded = torch.Generator().manual_seed(1)
    mixing = torch.randn(WIDTH, WIDTH, generator=seeded) * torch.logspace(0, -1, WIDTH)[:, None]
    return torch.randn(1024, WIDTH, generator=seeded) @ mixing if method == "calibrated" else None


def error(values, weight, inputs):
    """Relative, of the outputs if there are inputs."""
    missed, weight = values.float() - weight.float(), weight.float()
    if inputs is not None:
        missed, weight = missed @ inputs.T, weight @ inputs.T
    return float(missed.norm() / weight.norm().clamp(min=1e-30))


def rounded_values(codec, weights, inputs):
    """Calibrated on `inputs`, if there are any."""
    grids = [codec.grid(weight, weight.abs().max().item) for weight in weights]
    if inputs is None:
        return [grid.values(grid.nearest(w)) for grid, w in zip(grids, weights, strict=True)]
    statistics = Statistics.empty(inputs, WIDTH)
    statistics.add_inputs(inputs, inputs)
    results = solve([weight.float() for weight in weights], grids, statistics)
    return [grid.values(rounded) for grid, rounded in zip(grids, results, strict=True)]


@pytest.mark.parametrize("method", ["nearest", "calibrated"])
@pytest.mark.parametrize(("dtype", "fused"), [("BF16", True), ("F16", False)])
def test_no_kind_of_row_is_rounded_much_worse_than_by_the_runtime(
    method, dtype, fused, monkeypatch
):
    monkeypatch.setattr(rounding, "fused", lambda tensor: fused)
    inputs, worse = inputs_for(method), {}
    for codec, reference in codecs(dtype, inputs is not None):
        kinds = kinds_of_rows(128 if codec.name == "fp8_block" else 16)
        weights = [weight.to(TORCH_DTYPES[dtype]) for weight in kinds.values()]
        found, slack = rounded_values(codec, weights, inputs), 0
        for kind, weight, values in zip(kinds, weights, found, strict=True):
            ours, stock = (error(one, weight, inputs) for one in (values, reference(weight)))
            # The first kind gives the type's usual error. A scale in bf16 is up to 0.4% off.
            slack = slack or min(max(stock / 4, 0.004), 0.015)
            if not ours <= 1.25 * stock + slack:
                worse[codec.name, kind] = f"{ours:.3f} against {stock:.3f}"
    assert not worse, "\n".join(map(str, worse.items()))


@pytest.mark.parametrize("method", ["nearest", "calibrated"])
def test_no_fp16_weight_is_too_small_for_its_scales(method):
    inputs, normal = inputs_for(method), kinds_of_rows(16)["normal"]
    weights = [(normal * size).half() for size in (1, *torch.logspace(-2, -6, 9))]
    for codec, _ in codecs("F16", inputs is not None):
        if codec.name != "fp8_block":
            # GGUF stores a tensor that is smaller than the fourth in a dense type.
            found = rounded_values(codec, weights[:4] if codec.name in CODECS else weights, inputs)
            usual, *errors = map(partial(error, inputs=inputs), found, weights)
            assert max(errors) < 2 * usual + 0.02, (codec.name, usual, errors)
