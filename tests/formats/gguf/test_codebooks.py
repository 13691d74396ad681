"""The codebook types, judged by the gguf package's decoders."""

import gguf
import pytest
import torch

from bitkiln.formats.gguf.codebooks import CODEBOOKS
from bitkiln.numerics import rounding
from bitkiln.numerics.codebook.search import nearest_entries
from bitkiln.numerics.solver.low_rank import LowRankGram
from bitkiln.numerics.solver.quick import solve_quickly
from bitkiln.numerics.solver.solve import Layer, solve, solve_batch
from bitkiln.numerics.solver.statistics import Statistics

# The squared error of ggml's own quantizer on unit Gaussian weights, in build 9222.
GGML = {"IQ1_S": 0.237, "IQ1_M": 0.206, "IQ2_XXS": 0.119, "IQ2_XS": 0.091, "IQ2_S": 0.062}
GGML |= {"IQ3_XXS": 0.033, "IQ3_S": 0.0189}


def layer(seed=0):
    torch.manual_seed(seed)
    inputs = torch.randn(1024, 32) @ torch.randn(32, 256) / 3 + torch.randn(1024, 256)
    return torch.randn(64, 256), inputs * torch.randn(256).mul(0.5).exp()


def statistics_of(inputs):
    statistics = Statistics.empty(inputs, inputs.shape[1])
    statistics.add_inputs(inputs, inputs)
    return statistics


def decoded(codec, rounded):
    """What the file gives, which must be what the solver held."""
    blocks = codec.pack(rounded)["weight"].numpy()
    values = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[codec.name]))
    torch.testing.assert_close(values, codec.grid(None, None).values(rounded), rtol=1e-6, atol=0)
    return values


@pytest.mark.parametrize("name", CODEBOOKS)
def test_each_method_decodes_exactly_and_comes_closer(name):
    (weight, inputs), codec = layer(), CODEBOOKS[name]
    grid = codec.grid(None, None)
    plain = decoded(codec, grid.nearest(weight))
    assert (plain - weight).square().mean() < GGML[name]
    panels = LowRankGram.of(inputs.clone()).feedback(grid.adjacent)
    solved = solve_quickly(weight, grid, panels), solve([weight], [grid], statistics_of(inputs))[0]
    worst = ((plain - weight) @ inputs.T).square().mean()
    for rounded in solved:
        assert ((decoded(codec, rounded) - weight) @ inputs.T).square().mean() < 0.5 * worst


@pytest.mark.parametrize("name", CODEBOOKS)
def test_odd_rows_stay_finite_and_near(name):
    torch.manual_seed(0)
    weight, codec = torch.randn(5, 256), CODEBOOKS[name]
    weight[0], weight[1], weight[2], weight[3, :64] = 0, weight[1].abs(), weight[2] * 1e-3, 0
    weight[4, 7] = 12
    values = decoded(codec, codec.grid(None, None).nearest(weight))
    assert not values[0].any()
    assert ((values - weight).norm(dim=1)[1:] < 0.7 * weight.norm(dim=1)[1:]).all()


def test_types_of_equal_levels_and_batches_are_solved_as_alone():
    codecs = [CODEBOOKS["IQ2_XS"], CODEBOOKS["IQ2_S"]]
    grids, cases = [codec.grid(None, None) for codec in codecs], [layer(1), layer(2)]
    batch = solve_batch([Layer([w, w], grids, statistics_of(x)) for w, x in cases])
    for (weight, inputs), results in zip(cases, batch, strict=True):
        for codec, grid, rounded in zip(codecs, grids, results, strict=True):
            alone = solve([weight], [grid], statistics_of(inputs))[0]
            errors = [((decoded(codec, r) - weight) @ inputs.T).norm() for r in (rounded, alone)]
            assert abs(errors[0] / errors[1] - 1) < 0.03


@pytest.mark.parametrize("size", [4, 8])
def test_the_kernel_finds_what_torch_finds(size, monkeypatch):
    torch.manual_seed(size)
    given = torch.randn(3, size, 150), torch.rand(3, size), torch.rand(3, 2, 150) + 0.1
    errors, picks = nearest_entries(*given, book := torch.randn(200, size))
    monkeypatch.setattr(rounding, "fused", lambda tensor: False)
    expected = nearest_entries(*given, book)
    torch.testing.assert_close(errors, expected[0], rtol=1e-4, atol=1e-4)
    assert (picks == expected[1]).float().mean() > 0.99
