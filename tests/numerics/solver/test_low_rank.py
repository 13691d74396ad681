"""The low-rank feedback is GPTQ's, for the matrix that it stands for."""

import pytest
import torch

from bitkiln.formats.gguf.codebooks import CODEBOOKS
from bitkiln.formats.gguf.codecs import CODECS
from bitkiln.formats.mlx.codecs import AffineGrid
from bitkiln.numerics.grid import Grid
from bitkiln.numerics.solver.low_rank import LowRankGram
from bitkiln.numerics.solver.problem import UnusableStatistics
from bitkiln.numerics.solver.quick import solve_quickly


def inputs(tokens, width, seed=0):
    """A few strong directions over noise, with uneven sizes."""
    seeded = torch.Generator().manual_seed(seed)
    shared = torch.randn(tokens, 12, generator=seeded) @ torch.randn(12, width, generator=seeded)
    noise = torch.randn(tokens, width, generator=seeded)
    return (shared + noise) * torch.rand(width, generator=seeded).add(0.2)


@pytest.mark.parametrize(("width", "groups"), [(320, ()), (288, (32,)), (64, (16,))])
def test_the_panels_give_the_aims_and_costs_of_the_whole_matrix(width, groups):
    gram = LowRankGram.of(inputs(400, width))
    panels = gram.feedback(groups)
    order = torch.cat([panel.columns for panel in panels])
    whole = (gram.diagonal.diag() + gram.factor @ gram.factor.T).double()[order][:, order]
    lower = torch.linalg.cholesky(whole.flip(0, 1)).flip(0, 1).T
    errors = torch.randn(width, 5, generator=torch.Generator().manual_seed(1))
    expected = ((lower / lower.diagonal()[:, None]).tril(-1) @ errors.double()).float()
    state, shifts = torch.zeros(gram.factor.shape[1], 5), []
    for panel, own in zip(panels, errors.split(128), strict=True):
        shifts.append(panel.gain @ state + panel.coupling.tril(-1) @ own)
        state += panel.factor @ own
    torch.testing.assert_close(torch.cat(shifts), expected, atol=1e-3, rtol=1e-3)
    costs = torch.cat([panel.importance for panel in panels])
    torch.testing.assert_close(costs, lower.diagonal().square().float(), atol=0, rtol=1e-3)
    for size in groups:
        assert (order.view(-1, size) // size).diff().eq(0).all()


@pytest.mark.parametrize("tokens", [3, 40, 1000])
def test_held_out_error_falls_however_few_the_tokens(tokens):
    seen, unseen = inputs(tokens + 500, 256).split([tokens, 500])
    weight = torch.randn(48, 256, generator=torch.Generator().manual_seed(2))
    grid = Grid(range(-8, 8), 32, torch.float32, signed=True)
    ours = solve_quickly(weight, grid, LowRankGram.of(seen.clone()).feedback())
    plain, quick = (
        (unseen @ (grid.values(r) - weight).T).norm() for r in (grid.nearest(weight), ours)
    )
    assert quick < (0.6 if tokens == 1000 else 1.05) * plain


def test_repeated_tokens_and_unused_inputs_are_solved():
    seen = inputs(2, 128).repeat(300, 1)
    seen[:, :40] = 0
    assert all(panel.gain.isfinite().all() for panel in LowRankGram.of(seen).feedback())


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_inputs_without_information_are_unusable(value):
    with pytest.raises(UnusableStatistics):
        LowRankGram.of(torch.full((64, 32), float(value)))


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_S", "IQ3_XXS", "Q2_K", "Q3_K", "mlx2"])
def test_under_four_bits_each_output_keeps_its_size(name):
    codec = (CODEBOOKS | CODECS).get(name)
    grid = codec.grid(None, None) if codec else AffineGrid(2, 64, torch.float16)
    seeded = torch.Generator().manual_seed(3)
    weight, seen = (torch.randn(rows, 256, generator=seeded) for rows in (32, 4000))
    rounded = solve_quickly(weight, grid, LowRankGram.of(seen.clone()).feedback(grid.adjacent))
    exact, ours = seen @ weight.T, seen @ grid.values(rounded).T
    gains = (exact * ours).sum(0) / exact.square().sum(0)
    assert abs(gains.mean() - 1) < 0.005 and (gains - 1).abs().max() < 0.02


@pytest.mark.parametrize("name", ["IQ2_S", "IQ3_XXS", "Q3_K"])
def test_a_rare_token_with_huge_inputs_keeps_its_output(name):
    """A later layer subtracts such an output again, and leaves whatever is missed."""
    grid = (CODEBOOKS | CODECS)[name].grid(None, None)
    seeded = torch.Generator().manual_seed(4)
    weight, seen = (torch.randn(rows, 256, generator=seeded) for rows in (64, 4000))
    seen[::400, 77] = 3000
    rounded = solve_quickly(weight, grid, LowRankGram.of(seen.clone()).feedback(grid.adjacent))
    missed = (grid.values(rounded) - weight) @ seen[0]
    assert missed.norm() < 0.06 * (weight @ seen[0]).norm()
