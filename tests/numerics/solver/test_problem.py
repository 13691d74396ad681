"""The solver is judged on tokens that it never saw."""

import pytest
import torch

from bitkiln.formats.bitsandbytes.codecs import FourBitGrid
from bitkiln.numerics.solver.problem import build_problem
from bitkiln.numerics.solver.solve import solve
from bitkiln.numerics.solver.statistics import Statistics

WIDTH = 256


def statistics(inputs, shortfall):
    seen = Statistics.empty(inputs, WIDTH)
    for batch in zip(inputs.chunk(4), shortfall.chunk(4), strict=True):
        seen.add_outputs(*batch)
    return seen


def shift(inputs, shortfall):
    return build_problem(torch.zeros(64, WIDTH), statistics(inputs, shortfall)).target


@pytest.mark.parametrize("tokens", [64, 256, 512, 4096])
def test_the_refit_does_not_learn_error_that_the_inputs_cannot_predict(tokens):
    torch.manual_seed(tokens)
    learned = shift(torch.randn(tokens, WIDTH), torch.randn(tokens, 64))
    assert (torch.randn(4096, WIDTH) @ learned).square().mean() < 0.02


def test_with_ample_text_the_refit_takes_out_nearly_all_that_they_can():
    torch.manual_seed(0)
    inputs, truth = torch.randn(60_000, WIDTH), torch.randn(WIDTH, 64)
    assert torch.dist(shift(inputs, inputs @ truth), truth) < 0.1 * truth.norm()


@pytest.mark.parametrize(
    ("outputs", "inputs", "sum_name", "ridge"),
    [
        (256, 2048, "output_cross", 20),
        (2048, 512, "output_cross", 50),
        (2048, 512, "cross", 7 / 4),
        (256, 2048, "cross", 14),
    ],
)
def test_a_refit_is_trusted_by_the_width_of_what_it_mends(outputs, inputs, sum_name, ridge):
    """Inputs are uncorrelated, and the error to mend equals the layer's own output."""
    weight, gram = torch.ones(outputs, inputs), 2048 * torch.eye(inputs)
    sums = {sum_name: gram.clone() if sum_name == "cross" else 2048 * weight}
    target = build_problem(weight, Statistics(gram, tokens=2048, **sums)).target
    assert torch.allclose(target - 1, torch.tensor(1 / (1 + ridge)), rtol=0.01)


def test_one_huge_input_does_not_hold_back_the_refit_of_the_others():
    torch.manual_seed(0)
    inputs, truth = torch.randn(60_000, WIDTH), torch.randn(WIDTH, 64)
    inputs[:, 0] *= 50
    truth[0] = 0
    assert torch.dist(shift(inputs, inputs @ truth), truth) < 0.15 * truth.norm()


@pytest.mark.parametrize("tokens", [16, 128, 256, 512])
def test_little_text_never_makes_a_layer_worse_than_nearest(tokens):
    """These inputs have no structure, so all that the statistics show is chance."""
    torch.manual_seed(tokens)
    weight = torch.randn(64, WIDTH)
    grid = FourBitGrid("nf4", 64, True, weight)
    seen = statistics(torch.randn(tokens, WIDTH), torch.zeros(tokens, 64))
    ours, plain = solve([weight], [grid], seen)[0], grid.nearest(weight)
    assert torch.dist(grid.values(ours), weight) < torch.dist(grid.values(plain), weight)


def test_posing_leaves_the_weight_alone():
    torch.manual_seed(0)
    weight = torch.randn(WIDTH, 64).T
    before = weight.clone()
    build_problem(weight, statistics(torch.randn(512, WIDTH), torch.randn(512, 64)))
    assert torch.equal(weight, before)
