"""Rows of an attention head that make up for each other's rounding."""

import pytest
import torch

from bitkiln.formats.gguf.codecs import CODECS
from bitkiln.numerics import rounding
from bitkiln.numerics.solver.heads import find_heads
from bitkiln.numerics.solver.solve import solve
from bitkiln.numerics.solver.statistics import Statistics


def uneven(heads, size):
    """Gradients are white noise times this: in each head, some directions count for more."""
    turns = torch.linalg.qr(torch.randn(heads, size, size)).Q
    return torch.block_diag(*(torch.logspace(0, -1.5, size)[:, None] * turns))


def rounded(kind, weights, gradients=()):
    inputs = torch.randn(1024, 256, generator=torch.Generator().manual_seed(0))
    statistics, grid = Statistics.empty(inputs, 256), CODECS[kind].grid(weights[0], lambda: 1)
    statistics.add_gram(inputs)
    results = solve(weights, [grid] * len(weights), statistics, gradients)
    for result in results:
        again = grid.store_again(result.scales, result.scales.values, result.scales.offsets)
        torch.testing.assert_close(again.stored, result.scales.stored, rtol=0, atol=0)
    return list(map(grid.values, results))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "IQ4_XS"])
def test_queries_do_less_harm_and_values_stay_as_they_were(kind, fused, monkeypatch):
    monkeypatch.setattr(rounding, "fused", lambda tensor: fused)
    torch.manual_seed(0)
    harm, sizes = uneven(2, 64), torch.rand(128, 1) + 0.5
    queries, values = weights = [sizes * torch.randn(128, 256), torch.randn(128, 256)]
    gradients = [torch.randn(1024, 128) @ harm, torch.randn(1024, 128)]
    ours, row_by_row = rounded(kind, weights, gradients), rounded(kind, weights)
    after, before = ((harm @ (one[0] - queries)).square().sum() for one in (ours, row_by_row))
    assert after < 0.7 * before
    assert torch.equal(ours[1], row_by_row[1]) and not torch.equal(ours[1], values)


def test_a_pruned_weight_stays_zero():
    torch.manual_seed(0)
    weight = torch.randn(128, 256) * (torch.rand(128, 256) < 0.5)
    (found,) = rounded("Q3_K", [weight], [torch.randn(1024, 128) @ uneven(2, 64)])
    assert not found[weight == 0].any()
    assert not torch.equal(found, rounded("Q3_K", [weight])[0])


@pytest.mark.parametrize("size", [64, 80, 96, 128])
def test_the_size_of_a_head_is_found(size):
    torch.manual_seed(size)
    samples = torch.randn(1024, 4 * size) @ uneven(4, size)
    order = find_heads(samples, torch.ones(4 * size)).order
    assert torch.equal(order.sort().values, torch.arange(4 * size).view(4, size))


@pytest.mark.parametrize("fault", ["white", "zero", "not finite", "few tokens", "by chance"])
def test_gradients_that_teach_nothing_give_no_heads(fault):
    torch.manual_seed(0)
    noise = torch.randn(1024, 128)
    samples = {
        "white": noise,
        "zero": 0 * noise,
        "not finite": noise / 0,
        "few tokens": noise[:100] @ uneven(2, 64),
        "by chance": torch.cat([half @ uneven(2, 64) for half in noise.chunk(2)]),
    }[fault]
    assert find_heads(samples, torch.ones(128)) is None
