import pytest
import torch

from bitkiln.numerics.sparsity import SparsityTally


def weights(seed=0, tails=30):
    torch.manual_seed(seed)
    return torch.distributions.StudentT(tails).sample((64, 512))


def rounded(matrix, levels, group):
    runs = matrix.view(-1, group)
    step = runs.abs().amax(1, keepdim=True) / levels
    return ((runs / step).round() * step).view_as(matrix)


def pruned(matrix, kept, width):
    """By noisy size, as methods that weigh activations do."""
    runs = matrix.clone().view(-1, width)
    scores = runs.abs() * torch.rand_like(runs)
    return runs.scatter_(1, scores.topk(width - kept, largest=False).indices, 0).view_as(matrix)


def tally(*matrices):
    found = SparsityTally()
    for matrix in matrices:
        found.add(matrix)
    return found


@pytest.mark.parametrize("tails", [4, 30])
@pytest.mark.parametrize("group", [32, 128, 512])
@pytest.mark.parametrize("levels", [1, 2, 3, 7, 127])
def test_rounding_alone_is_not_pruning(levels, group, tails):
    matrix = rounded(weights(levels, tails), levels, group)
    found = tally(matrix)
    assert found.sentence() is None
    assert found.result().zeros == (matrix == 0).float().mean()


@pytest.mark.parametrize("levels", [None, 7, 127])
@pytest.mark.parametrize(
    ("kept", "width", "pattern"),
    [
        (2, 4, "2:4"),
        (1, 4, "1:4"),
        (4, 8, "4:8"),
        (8, 16, "8:16"),
        (256, 512, None),
        (80, 512, None),
    ],
)
def test_pruning_is_found_before_and_after_rounding(kept, width, pattern, levels):
    matrix = pruned(weights(), kept, width)
    found = tally(rounded(matrix, levels, 128) if levels else matrix).result()
    assert (found.pruned, found.pattern) == (True, pattern)


def test_one_weight_too_many_breaks_a_pattern():
    matrix = pruned(weights(), 2, 4)
    matrix[0, :16] = 1
    assert "no single n:m pattern" in tally(matrix).sentence()


def test_a_partly_pruned_model_says_how_much():
    sentence = tally(pruned(weights(), 2, 4), weights()).sentence()
    assert "25.0% of its linear weights are zero, in a 2:4 pattern" in sentence
    assert "pruned layers hold 50%" in sentence


def test_empty_layers_and_an_empty_model_are_not_pruned():
    assert tally().sentence() is None
    assert tally(torch.zeros(8, 32), torch.zeros(0, 32), weights()).sentence() is None
