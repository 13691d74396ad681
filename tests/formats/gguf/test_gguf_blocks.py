import gguf
import numpy as np
import pytest
import torch

from bitkiln.formats.gguf.codecs import CODECS, holds
from bitkiln.numerics import rounding
from bitkiln.numerics.solver import solve as solver
from bitkiln.numerics.solver.refit import refit_scales
from bitkiln.numerics.solver.solve import solve
from bitkiln.numerics.solver.statistics import Statistics

PLAIN = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")


def awkward_blocks(seed):
    seeded = torch.Generator().manual_seed(seed)

    def normal(count=256):
        return torch.randn(count, 32, generator=seeded)

    def whole(top):
        return torch.randint(-top, top + 1, (256, 32), generator=seeded).float()

    sizes = 10 ** torch.linspace(-36, 36, 1024)[:, None]
    # With a peak of twice the number of steps, every odd value lies halfway between two codes.
    ties = [whole(top).index_fill(1, torch.tensor(seed), top) for top in (1, 15, 16, 31, 32, 254)]
    pruned = normal().masked_fill(normal() > 0, 0)
    constant = normal()[:, :1].expand(-1, 32)
    zeros = torch.zeros(2, 32)
    return torch.cat([normal(1024) * sizes, *ties, pruned, constant, normal().abs(), zeros])


@pytest.fixture(params=["fused", "torch"])
def path(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(rounding, "fused", lambda tensor: False)


def encode(values, name):
    codec = CODECS[name]
    return codec.pack(codec.grid(values, None).nearest(values))["weight"]


def encoded(values, name):
    # A tensor that is made without naming a device fails here, as it would on a GPU.
    with torch.device("meta"):
        return encode(values, name).numpy()


def reference(values, name):
    with np.errstate(all="ignore"):
        return gguf.quantize(values.float().numpy(), gguf.GGMLQuantizationType[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", PLAIN)
def test_blocks_have_the_bytes_of_the_gguf_package(path, name, dtype):
    for seed in range(4):
        values = awkward_blocks(seed).to(dtype)
        # Which of +0 and -0 is a block's minimum is up to the CPU, also in the reference.
        values = values[values.isfinite().all(1)] + 0.0
        assert np.array_equal(encoded(values, name), reference(values, name))


@pytest.mark.parametrize("name", PLAIN)
def test_subnormal_weights_decode_to_zero(path, name):
    values = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)) * 1e-40
    assert not gguf.dequantize(encoded(values, name), gguf.GGMLQuantizationType[name]).any()


def test_a_tensor_of_many_slices_is_rounded_like_a_small_one():
    values = torch.randn(70_001, 32, generator=torch.Generator().manual_seed(0))
    assert np.array_equal(encoded(values, "Q5_1"), reference(values, "Q5_1"))


@pytest.mark.parametrize("name", PLAIN)
def test_whatever_a_type_is_said_to_hold_survives_in_diffusers(name):
    from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

    peaks = [peak for peak in np.logspace(-10, 8, 400).tolist() if holds(name, peak)]
    assert 1e-8 < min(peaks) < 1e-3 < 1e4 < max(peaks) < 1e5
    values = torch.tensor(peaks)[:, None] * torch.linspace(-1, 1, 32)
    packed = GGUFParameter(encode(values, name), quant_type=gguf.GGMLQuantizationType[name])
    errors = (dequantize_gguf_tensor(packed).float() - values).norm(dim=1) / values.norm(dim=1)
    assert errors.max() < 0.1


def layer(seed=0):
    """Heavy tails, unequal rows, a row of zeros, one of one sign, and correlated inputs."""
    torch.manual_seed(seed)
    weight = (
        0.03
        * torch.randn(24, 512)
        * torch.randn(24, 512).mul(0.3).exp()
        * (0.5 + torch.rand(24, 1))
    )
    weight[0], weight[1] = 0, weight[1].abs()
    return weight, torch.randn(2048, 512) @ (
        torch.randn(512, 512) * torch.logspace(0, -2, 512)[:, None]
    )


def calibrated(weight, inputs, grid):
    statistics = Statistics.empty(inputs, 512)
    statistics.add_inputs(inputs, inputs)
    return solve([weight], [grid], statistics)[0]


@pytest.mark.parametrize("name", CODECS)
def test_every_type_decodes_to_the_grids_values_and_gains_from_calibration(path, name):
    (weight, inputs), codec, errors = layer(), CODECS[name], []
    grid = codec.grid(weight, None)
    for rounded in (grid.nearest(weight), calibrated(weight, inputs, grid)):
        packed = codec.pack(rounded)["weight"]
        assert packed.shape == codec.shapes(24, 512)["weight"].shape
        values = torch.from_numpy(gguf.dequantize(packed.numpy(), gguf.GGMLQuantizationType[name]))
        assert values.equal(grid.values(rounded))
        assert not values[0].any()
        errors.append(((values - weight) @ inputs.T).norm() / (weight @ inputs.T).norm())
    assert errors[0] < 1.9 / len(grid.levels)
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS"])
def test_refitting_two_level_scales_makes_no_row_worse(name):
    (weight, inputs), grid = layer(1), CODECS[name].grid(None, None)
    rounded, hessian = grid.nearest(weight), inputs.T @ inputs
    solution = solver.Solution([grid], [rounded.scales], torch.zeros(512, 24, dtype=torch.bool))
    solution.codes = rounded.codes.T.contiguous()
    before = weight.T - solution.values()
    solution.rescale(
        *refit_scales(solution, before.clone(memory_format=torch.contiguous_format), hessian[None])
    )
    old, new = ((inputs @ error).norm(dim=0) for error in (before, weight.T - solution.values()))
    assert (new <= old * 1.0001).all() and new.sum() < old.sum()


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K"])
def test_choosing_steps_in_turn_beats_choosing_them_first(name, monkeypatch):
    (weight, inputs), grid = layer(2), CODECS[name].grid(None, None)

    def error():
        return ((grid.values(calibrated(weight, inputs, grid)) - weight) @ inputs.T).norm().item()

    in_turn = error()
    with monkeypatch.context() as patch:
        patch.setattr(rounding, "fused", lambda tensor: False)
        assert error() == pytest.approx(in_turn, rel=0.03)
    monkeypatch.setattr(grid, "scales_with_feedback", False)
    assert in_turn < error()
