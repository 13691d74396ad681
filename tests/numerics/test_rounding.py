import bitsandbytes.functional as bnb
import pytest
import torch

from bitkiln import BitkilnError
from bitkiln.formats.bitsandbytes.codecs import FourBitGrid, code_book
from bitkiln.numerics import rounding
from bitkiln.numerics.dtypes import checked_cast, checked_chunks, finite_peak
from bitkiln.numerics.jit import in_order
from bitkiln.numerics.levels import midpoints

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def awkward(seed, dtype):
    """Heavy tails, rows of very different size, zeros, and values on and beside midpoints."""
    seeded = torch.Generator().manual_seed(seed)
    weight = torch.randn(96, 128, generator=seeded) ** 3
    weight *= 10.0 ** torch.randint(-6, 2, (96, 1), generator=seeded)
    weight[0], weight[1, ::2], weight[2, :64] = 0, 0, -0.0
    for row, kind in enumerate(("nf4", "fp4"), 3):
        bounds = torch.tensor(midpoints(sorted(code_book(kind)[0].tolist())))
        near = [bounds, bounds.nextafter(bounds + 1), bounds.nextafter(bounds - 1)]
        weight[row, :64] = torch.cat([*near, torch.ones(19)])
    return weight.to(dtype)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_four_bit_codes_and_scales_equal_bitsandbytes(kind, dtype):
    for seed in range(10):
        weight = awkward(seed, dtype)
        expected, state = bnb.quantize_4bit(weight, quant_type=kind, compress_statistics=True)
        rounded = FourBitGrid(kind, 64, True, weight).nearest(weight)
        packed = rounding.pack_nibbles(rounded.codes, code_book(kind)[1], first_high=True)
        assert torch.equal(packed, expected.view(-1))
        assert torch.equal(rounded.scales.stored["absmax"], state.absmax)
        assert torch.equal(rounded.scales.stored["nested_absmax"], state.state2.absmax)


def test_fp8_kernel_equals_torch_for_every_bf16_value():
    values = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16)
    values = values[values.isfinite()].view(1, -1)
    for factor in (1.0, 0.37, 1000.0):
        expected = (values.float() * factor).clamp(-448, 448).to(torch.float8_e4m3fn)
        found = rounding.e4m3_codes(values, torch.tensor([factor]))
        assert torch.equal(found, expected.view(torch.uint8))


def test_a_matrix_of_many_chunks_is_rounded_like_its_rows(monkeypatch):
    weight = awkward(0, torch.bfloat16)
    whole = FourBitGrid("nf4", 64, False, weight).nearest(weight)
    monkeypatch.setattr(rounding, "_CHUNK", 64 * 7)
    assert torch.equal(FourBitGrid("nf4", 64, False, weight).nearest(weight).codes, whole.codes)


@pytest.mark.parametrize(
    ("value", "dtype", "words"),
    [
        (float("nan"), "BF16", "NaN"),
        (-float("inf"), "F32", "infinite"),
        (-7e4, "F16", "too large for fp16"),
        (3.4e38, "BF16", "too large for bf16"),
        (1e-12, "F16", "would be zero"),
    ],
)
def test_a_value_that_would_be_lost_is_refused_by_name(value, dtype, words):
    tensor = torch.zeros(1000)
    tensor[777] = value
    with pytest.raises(BitkilnError, match=f"some.weight .*{words}"):
        checked_cast(tensor, dtype, "some.weight")


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_groups_extremes_equal_torchs(dtype):
    for seed in range(5):
        groups = awkward(seed, dtype).view(-1, 32)
        groups[10], groups[11] = groups[10].abs(), -groups[11].abs()
        assert torch.equal(rounding.absmax(groups), groups.abs().amax(1).float())
        assert torch.equal(
            torch.stack(rounding.bounds(groups)), torch.stack(groups.aminmax(dim=1)).float()
        )


@pytest.mark.parametrize("sign", [1, -1])
def test_one_value_decides_a_large_tensors_peak(sign):
    values = torch.ones(100_003, dtype=torch.bfloat16)
    values[-1] = 3 * sign
    assert finite_peak(values, "some.weight") == 3
    for value, words in ((torch.nan, "NaN"), (torch.inf, "infinite")):
        values[-1] = value * sign
        with pytest.raises(BitkilnError, match=words):
            finite_peak(values, "some.weight")


def test_only_a_tensor_that_vanishes_whole_is_refused():
    faint, plain = torch.full((4,), 1e-21), torch.ones(4)
    for chunks in ([faint, plain], [plain, faint]):
        assert torch.cat(list(checked_chunks(chunks, 8, "F16", "some.weight"))).sum() == 4
    pieces = checked_chunks([faint, faint], 8, "F16", "some.weight")
    next(pieces)
    with pytest.raises(BitkilnError, match="would be zero"):
        next(pieces)


@pytest.mark.parametrize("threads", [1, 3])
def test_work_on_threads_keeps_its_order_and_reads_only_a_little_ahead(threads):
    taken = []
    items = (taken.append(number) or number for number in range(20))
    for number, found in enumerate(in_order(lambda item: -item, items, threads)):
        assert found == -number
        assert len(taken) <= number + 1 + threads
    assert number == 19
