import pytest
import torch

from bitkiln.formats.bitsandbytes.codecs import FourBitGrid
from bitkiln.formats.compressed_tensors.codecs import IntegerGrid, Nvfp4Grid
from bitkiln.formats.gguf.grids import BlockGrid
from bitkiln.numerics import rounding
from bitkiln.numerics.grid import Grid
from bitkiln.numerics.solver.problem import UnusableStatistics
from bitkiln.numerics.solver.refit import refit_scales
from bitkiln.numerics.solver.scale_search import round_with_search, search_scales
from bitkiln.numerics.solver.solution import Solution
from bitkiln.numerics.solver.solve import Layer, solve, solve_batch
from bitkiln.numerics.solver.statistics import Statistics

GRIDS = {
    "nf4": lambda weight: FourBitGrid("nf4", 64, True, weight),
    "fp4": lambda weight: FourBitGrid("fp4", 64, False, weight),
    "int4": lambda weight: IntegerGrid(4, 64, torch.bfloat16),
    "nvfp4": lambda weight: Nvfp4Grid(weight.abs().max().item()),
    "int8": lambda weight: IntegerGrid(8, 64, torch.float32),
    "signed": lambda weight: BlockGrid(4, has_offsets=False),
    "offsets": lambda weight: BlockGrid(4, has_offsets=True),
    "uneven 5": lambda weight: Grid([-1, -0.4, 0, 0.4, 1], 32, torch.float32),
    "uneven 41": lambda weight: Grid(torch.arange(-20, 21).div(20).sinh(), 32, torch.float32),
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
    assert grid.signed or (searched.scales.values > 0).all()


def test_the_refit_takes_out_error_from_earlier_layers():
    weight, originals = layer(0)
    inputs, grid = 0.8 * originals, GRIDS["nf4"](weight)
    blind, aware = (solved(weight, grid, seen(inputs, goal)) for goal in (inputs, originals))
    errors = [torch.dist(inputs @ values.T, originals @ weight.T) for values in (blind, aware)]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("name", ["nf4", "fp4", "int4", "nvfp4", "int8", "signed"])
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

    def error():
        rounded = grid.round_on(weight, search_scales(weight, importance, grid))
        return ((grid.values(rounded) - weight).square() * importance).sum().item()

    fused = error()
    monkeypatch.setattr(rounding, "fused", lambda tensor: False)
    assert error() == pytest.approx(fused, rel=0.005)


def test_refitting_scales_recovers_those_of_a_weight_that_lies_on_the_grid():
    weight, inputs = layer(0)
    grid = FourBitGrid("nf4", 64, False, weight)
    exact, hessian = grid.nearest(weight), inputs.T @ inputs
    scales = 1.1 * exact.scales.values
    state = Solution([grid], [grid.store(scales)], torch.zeros_like(weight.T, dtype=torch.bool))
    state.codes = exact.codes.T.contiguous()

    def error():
        return grid.values(exact).T - state.values()

    losses = []
    for _ in range(12):
        losses.append((inputs @ error()).square().sum(0))
        state.rescale(*refit_scales(state, error().contiguous(), hessian[None]))
        # The last group has just taken its best step, given all the moves before it.
        slope = (state.levels()[128:] * (hessian @ error())[128:]).sum(0)
        assert slope.abs().max() < 1e-3 * losses[0].max()
    assert (losses[-1] < 0.01 * losses[0]).all()


@pytest.mark.parametrize("count", [2, 3, 8, 16, 17, 64, 256])
@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize("fused", [True, False])
def test_every_grid_rounds_to_its_nearest_value(count, even, fused, monkeypatch):
    monkeypatch.setattr(rounding, "fused", lambda tensor: fused)
    torch.manual_seed(count)
    levels = torch.arange(count) - 1.0 if even else torch.randn(count).sort().values
    grid, weight = Grid(levels, 32, torch.float32, has_offsets=True), torch.randn(8, 64)
    rounded = grid.nearest(weight)
    values = rounded.scales.values[..., None] * levels + rounded.scales.offsets[..., None]
    least = (weight.view(8, 2, 32, 1) - values[:, :, None]).abs().amin(-1).view(8, 64)
    assert torch.allclose((grid.values(rounded) - weight).abs(), least, atol=1e-5)


@pytest.mark.parametrize("levels", [[0], [1, 0], range(257)])
def test_levels_that_cannot_be_searched_are_refused(levels):
    weight, inputs = layer(0)
    with pytest.raises(ValueError, match="2 to 256 ascending"):
        solved(weight, Grid(levels, 32, torch.float32), seen(inputs))


class EvenPairs(Grid):
    """A toy codebook: two neighbouring weights take integers whose sum is even."""

    adjacent = (2,)

    def __init__(self):
        super().__init__(range(-8, 8), 32, torch.float32)
        pairs = torch.cartesian_prod(*[torch.tensor(self.levels)] * 2)
        self.book = pairs[pairs.sum(1) % 2 == 0]

    def round_panel(self, panel):
        for start in range(0, panel.aims.shape[1], 2):
            run = slice(start, start + 2)
            aims = panel.aims[:, run] + panel.coupling[:, run, :start] @ panel.residuals[:, :start]
            scales = panel.scales.values[panel.groups[:, run]]
            levels = self.book[torch.cdist((aims / scales).mT, self.book).argmin(-1)].mT
            panel.codes[:, run] = levels + 8
            panel.residuals[:, run] -= levels * scales


def test_a_grid_that_rounds_runs_of_columns_needs_no_change_to_the_solver():
    (weight, inputs), grid = layer(0), EvenPairs()
    (rounded,) = solve([weight], [grid], seen(inputs))
    assert not (rounded.codes.view(-1, 2).sum(1) % 2).any()
    # Rounding each weight to its nearest integer has twice as many values to choose from.
    ours, plain = (grid.values(one) - weight for one in (rounded, grid.nearest(weight)))
    assert (ours @ inputs.T).norm() < (plain @ inputs.T).norm()


def test_weights_of_one_group_are_each_solved_on_their_own_grid():
    weight, inputs = layer(0)
    grids = [make(weight) for make in GRIDS.values()]
    together = solve([weight] * len(grids), grids, seen(inputs))
    for grid, rounded in zip(grids, together, strict=True):
        found, alone = grid.values(rounded), solved(weight, grid, seen(inputs))
        errors = [((values - weight) @ inputs.T).norm().item() for values in (found, alone)]
        assert errors[0] == pytest.approx(errors[1], rel=0.05)


@each_grid
def test_layers_in_a_batch_come_out_as_they_do_alone(name):
    def posed(seed):
        weight, inputs = layer(seed)
        halves = weight.chunk(2)
        return Layer(halves, [GRIDS[name](half) for half in halves], seen(inputs, 1.1 * inputs))

    for seed, together in enumerate(solve_batch([posed(seed) for seed in range(3)])):
        alone = solve(**vars(posed(seed)))
        for one, other in zip(together, alone, strict=True):
            assert (one.codes == other.codes).float().mean() > 0.9
