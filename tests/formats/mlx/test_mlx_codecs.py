"""Packing and rounding, beside MLX's own."""

import pytest
import torch
from safetensors.torch import load_file

from bitkiln.formats.mlx import BITS, GROUP_SIZES
from bitkiln.formats.mlx.codecs import Affine, AffineGrid, pack_stream
from bitkiln.numerics import rounding
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.safetensors import write_shard
from support import mlx


def weights():
    torch.manual_seed(0)
    normal = 0.05 * torch.randn(64, 256)
    return {
        "normal": normal,
        "heavy tails": normal * torch.randn_like(normal).exp(),
        "one outlier": normal.index_fill(1, torch.tensor([5, 200]), 9.0),
        "positive": normal + 0.3,
    }


def encoded(weight, bits, group):
    codec = Affine(bits, group, "BF16")
    grid = codec.grid(weight, lambda: 0)
    rounded = grid.nearest(weight)
    return codec.pack(rounded), rounded


def decoded_by_mlx(words, scales, biases, bits, group):
    mx, _ = mlx.libraries()
    wide = (part.astype(mx.float32) for part in (scales, biases))
    return mlx.as_torch(mx.dequantize(words, *wide, group, bits))


def ours_by_mlx(packed, bits, group):
    mx, _ = mlx.libraries()
    parts = packed["weight"], packed["scales"].float(), packed["biases"].float()
    return decoded_by_mlx(*(mx.array(part.numpy()) for part in parts), bits, group)


@pytest.mark.parametrize("group", GROUP_SIZES)
@pytest.mark.parametrize("bits", BITS.values())
def test_nearest_has_no_more_error_than_mlxs_rounding(bits, group):
    mx, _ = mlx.libraries()
    for name, weight in weights().items():
        weight = weight.bfloat16()
        ours = ours_by_mlx(encoded(weight, bits, group)[0], bits, group)
        given = mx.array(weight.float().numpy()).astype(mx.bfloat16)
        theirs = decoded_by_mlx(*mx.quantize(given, group, bits), bits, group)
        assert (ours - weight).norm() <= (theirs - weight).norm(), name


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_quick_search_is_as_good_as_its_torch_twin(bits, monkeypatch):
    def errors():
        grid = AffineGrid(bits, 64, torch.bfloat16)
        matrices = (weight.bfloat16() for weight in weights().values())
        return [float((grid.values(grid.nearest(m)) - m).norm()) for m in matrices]

    found = errors()
    monkeypatch.setattr(rounding, "fused", lambda tensor: False)
    assert found == pytest.approx(errors(), rel=0.01)


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_one_pass_gives_what_rounding_and_then_packing_give(bits, dtype):
    torch.manual_seed(bits)
    for group in GROUP_SIZES:
        # Rows that are no multiple of a vector, with scales down to below the smallest float.
        sizes = torch.logspace(3, -9 if dtype == "F16" else -40, 37)[:, None]
        weight = (sizes * torch.randn(37, 3 * group)).to(TORCH_DTYPES[dtype])
        codec = Affine(bits, group, dtype)
        expected = codec.pack(codec.grid(weight, lambda: 0).nearest(weight))
        torch.testing.assert_close(codec.nearest_packed(weight), expected, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [2, 3])
def test_coarse_types_keep_zero_and_each_groups_peak(bits):
    weight = weights()["heavy tails"].index_fill(1, torch.arange(0, 256, 64), 0).bfloat16()
    found = ours_by_mlx(encoded(weight, bits, 64)[0], bits, 64).view(-1, 64)
    groups = weight.view(-1, 64).float()
    peaks = groups.abs().amax(1, keepdim=True)
    # A group may have its peak with both signs, and then one of the two is kept.
    assert ((found == groups) & (groups.abs() == peaks)).any(1).all()
    assert (found[:, :1].abs() < peaks / 128).all()


@pytest.mark.parametrize("bits", BITS.values())
def test_groups_of_one_value_are_exact(bits):
    weight = torch.tensor([0.0, -3.0, 1e-30, 1e30]).repeat_interleave(32)[None].bfloat16()
    assert torch.equal(ours_by_mlx(encoded(weight, bits, 32)[0], bits, 32), weight.float())


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("bits", BITS.values())
def test_mlx_unpacks_the_codes_of_the_kernel_and_of_its_torch_twin(bits, fused, monkeypatch):
    monkeypatch.setattr(rounding, "fused", lambda tensor: fused)
    torch.manual_seed(bits)
    codes = torch.randint(1 << bits, (5, 96), dtype=torch.uint8)
    scales = {"scales": torch.ones(5, 3), "biases": torch.zeros(5, 3)}
    assert torch.equal(ours_by_mlx({"weight": pack_stream(codes, bits)} | scales, bits, 32), codes)


@pytest.mark.parametrize("width", [4, 3])
def test_a_shard_takes_a_stack_in_any_order(width, tmp_path):
    stack, info = torch.randn(3, 1, width).half(), TensorInfo((3, 1, width), "F16")
    with write_shard(tmp_path / "file", [(key, info) for key in "abcd"]) as shard:
        for slot, other in zip((2, 0, 1), "bcd", strict=True):
            shard.add_slot("a", info, slot, stack[slot].view(-1).split(2))
            shard.add(other, stack * ord(other))
    found = load_file(tmp_path / "file")
    assert torch.equal(found["a"], stack) and torch.equal(found["c"], stack * ord("c"))


def test_a_stack_with_a_gap_is_not_saved(tmp_path):
    info = TensorInfo((2, 4), "F32")
    with (
        pytest.raises(ValueError, match="lacks"),
        write_shard(tmp_path / "file", [("a", info)]) as shard,
    ):
        shard.add_slot("a", info, 1, [torch.ones(4)])
    assert not list(tmp_path.iterdir())
