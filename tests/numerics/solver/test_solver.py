import pytest
import torch

from bitkiln.formats.bitsandbytes.codecs import FourBitGrid
from bitkiln.formats.compressed_tensors.codecs import IntegerGrid, Nvfp4Grid
from bitkiln.numerics import rounding
from bitkiln.numerics.solver import solve as solver
from bitkiln.numerics.solver.problem import UnusableStatistics
from bitkiln.numerics.solver.scale_search import round_with_search, search_scales
from bitkiln.numerics.solver.solve import solve
from bitkiln.numerics.solver.statistics import Statistics

GRIDS = {
    "nf4": lambda weight: FourBitGrid("nf4", 64, True, weight),
    "fp4": lambda weight: FourBitGrid("fp4", 64, False, weight),
    "int4": lambda weight: IntegerGrid(4, 64, torch.bfloat16),
    "nvfp4": lambda weight: Nvfp4Grid(weight.abs().max().item()),
}
each_grid = pytest.mark.parametrize("name", GRIDS)


def layer(seed, tokens=1024):
    """A weight, and inputs whose features are correlated and unequal, as real ones are."""
    seeded = torch.Generator().manual_seed(seed)
    mixing = torch.randn(192, 192, generator=seeded) * torch.logspace(0, -2, 192)[:, None]
    inputs = torch.randn(tokens, 192, generator=seeded) @ mixing
    return 0.05 * torch.randn(64, 192, generator=seeded), inputs


def seen(inputs, originals=None):
    statistics = Statistics.empty(inputs, inputs.shape[1])
    statistics.add_inputs(inputs, inputs if originals is None else originals)
    return statistics


def solved(weight, grid, statistics):
    return grid.values(solve([weight], [grid], statistics)[0])


@each_grid
@pytest.mark.parametrize("seed", range(3))
def test_solving_at_least_halves_the_output_error(name, seed):
    weight, inputs = layer(seed)
    grid = GRIDS[name](weight)
    plain, ours = grid.values(grid.nearest(weight)), solved(weight, grid, seen(inputs))
    errors = [((values - weight) @ inputs.T).square().sum() for values in (plain, ours)]
    assert errors[1] < 0.5 * errors[0]


@each_grid
def test_a_scale_search_lowers_weight_error(name):
    weight, _ = layer(0)
    grid = GRIDS[name](weight)
    searched, plain = round_with_search(weight, grid), grid.nearest(weight)
    assert torch.dist(grid.values(searched), weight) < 0.98 * torch.dist(grid.values(plain), weight)
    assert (searched.scales.values > 0).all()


def test_the_refit_takes_out_error_from_earlier_layers():
    weight, originals = layer(0)
    inputs, grid = 0.8 * originals, GRIDS["nf4"](weight)
    blind, aware = (solved(weight, grid, seen(inputs, goal)) for goal in (inputs, originals))
    errors = [torch.dist(inputs @ values.T, originals @ weight.T) for values in (blind, aware)]
    assert errors[1] < 0.7 * errors[0]


@each_grid
def test_zeros_stay_zeros(name):
    weight, inputs = layer(1)
    weight.view(-1, 4)[:, 1:3] = 0
    weight[5] = 0
    values = solved(weight, GRIDS[name](weight), seen(inputs, 1.1 * inputs))
    assert (values[weight == 0] == 0).all()
    assert torch.dist(values, weight) < 0.4 * weight.norm()


def test_inputs_that_never_fired_keep_their_weights():
    weight, inputs = layer(2, tokens=8)
    inputs[:, :64] = 0
    values = solved(weight, GRIDS["nf4"](weight), seen(inputs))
    assert torch.dist(values[:, :64], weight[:, :64]) < 0.12 * weight[:, :64].norm()


@pytest.mark.parametrize("fill", [0.0, float("nan"), float("inf")])
def test_useless_statistics_are_reported(fill):
    weight, inputs = layer(0)
    with pytest.raises(UnusableStatistics):
        solved(weight, GRIDS["nf4"](weight), seen(torch.full_like(inputs, fill)))


def test_statistics_summed_in_tiles_and_batches_equal_the_whole_products():
    torch.manual_seed(0)
    inputs, originals, weight = torch.randn(90, 1100), torch.randn(90, 1100), torch.randn(8, 1100)
    by_input, by_output = Statistics.empty(inputs, 1100), Statistics.empty(inputs, 1100)
    for mine, theirs in zip(inputs.split(30), originals.split(30), strict=True):
        by_input.add_inputs(mine, theirs)
        by_output.add_outputs(mine, (theirs - mine) @ weight.T)
    for statistics in (by_input, by_output):
        assert torch.allclose(statistics.hessian(), inputs.T @ inputs, atol=1e-3)
        expected = weight @ (originals - inputs).T @ inputs
        assert torch.dist(statistics.correction(weight), expected) < 0.01 * expected.norm()


@each_grid
def test_the_torch_scale_search_agrees_with_the_kernel(name, monkeypatch):
    weight, inputs = layer(0)
    grid, importance = GRIDS[name](weight), inputs.square().mean(0)
    fused = search_scales(weight, importance, grid)
    monkeypatch.setattr(rounding, "fused", lambda tensor: False)
    plain = search_scales(weight, importance, grid)
    assert torch.isclose(fused, plain, rtol=1e-4).float().mean() > 0.99


def test_refitting_scales_recovers_those_of_a_weight_that_lies_on_the_grid():
    weight, inputs = layer(0)
    grid = FourBitGrid("nf4", 64, False, weight)
    exact, hessian = grid.nearest(weight), inputs.T @ inputs
    scales = 1.1 * exact.scales.values
    state = solver._State(grid, [grid.store(scales)], torch.zeros_like(weight.T, dtype=torch.bool))
    state.codes = exact.codes.T.contiguous()

    def error():
        return grid.values(exact).T - state.values()

    losses = []
    for _ in range(12):
        losses.append((inputs @ error()).square().sum(0))
        state.rescale([grid.store(solver._refit_scales(state, hessian @ error(), hessian).T)])
        # The last group has just taken its best step, given all the moves before it.
        slope = (state.unscaled(slice(128, None)) * (hessian @ error())[128:]).sum(0)
        assert slope.abs().max() < 1e-3 * losses[0].max()
    assert (losses[-1] < 0.01 * losses[0]).all()
