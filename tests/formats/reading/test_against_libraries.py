"""Many more variants than there are fixtures, for the libraries that are installed."""

import itertools
import json
import random

import pytest
import torch
from bitsandbytes import functional as bnb
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme

from bitkiln.formats.reading.bits import unpack_stream
from bitkiln.records.errors import BitkilnError
from formats.reading import folders

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def four_bit(folder, shape, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    codes, state = bnb.quantize_4bit(torch.randn(shape).to(dtype), **options)
    parts = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    folders.write_layer(folder, {"weight": codes} | parts, {"load_in_4bit": True}, dtype)
    return folders.opened(folder).tensors, bnb.dequantize_4bit(codes, state)


@pytest.mark.parametrize("seed", range(24))
def test_four_bit_weights_equal_bitsandbytes(tmp_path, seed):
    choose = random.Random(seed).choice
    block = choose((32, 64, 128, 1024))
    shape = (choose((2, 40, 300)), block * choose((1, 3)))
    tensors, expected = four_bit(
        tmp_path,
        shape,
        choose(DTYPES),
        blocksize=block,
        quant_type=choose(("nf4", "fp4")),
        compress_statistics=choose((True, False)),
        quant_storage=choose((torch.uint8, *DTYPES)),
    )
    tensors.reshape("layer.weight", shape, False)
    assert torch.equal(tensors.read("layer.weight"), expected)


def test_an_odd_number_of_weights_loses_its_padding(tmp_path):
    # The library would spend many seconds compiling its code for such shapes.
    with torch.compiler.set_stance("force_eager"):
        tensors, expected = four_bit(tmp_path, (7, 15), quant_type="nf4")
    tensors.reshape("layer.weight", (7, 15), False)
    assert torch.equal(tensors.read("layer.weight"), expected)


def test_a_conv1d_is_turned_back(tmp_path):
    tensors, expected = four_bit(tmp_path, (32, 64), quant_type="nf4")
    tensors.reshape("layer.weight", (64, 32), True)
    assert torch.equal(tensors.read("layer.weight"), expected.T)


def test_the_right_count_in_the_wrong_shape_is_refused(tmp_path):
    tensors, _ = four_bit(tmp_path, (32, 64), quant_type="nf4")
    tensors.reshape("layer.weight", (64, 32), False)
    with pytest.raises(BitkilnError, match=r"layer.weight decodes to the shape \[32, 64\]"):
        tensors.read("layer.weight")


def check_compressed(folder, layout, shape, grid, dtype, **weights):
    torch.manual_seed(0)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    scale = ((torch.rand(grid) + 1) / 2 ** weights["num_bits"] * 4).to(dtype)
    state = {"weight": torch.randn(shape).to(dtype), "weight_scale": scale}
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-2, 2, grid, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(layout)
    parts = compressor.compress(state, scheme)
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    tensors = folders.opened(folders.write_layer(folder, parts, config, dtype)).tensors
    tensors.reshape("layer.weight", shape, False)
    assert torch.equal(tensors.read("layer.weight"), compressor.decompress(parts, scheme)["weight"])


@pytest.mark.parametrize(
    ("bits", "symmetric", "group"), list(itertools.product(range(2, 9), (True, False), (32, -1)))
)
def test_packed_integers_equal_compressed_tensors(tmp_path, bits, symmetric, group):
    shape, grid = ((45, 96), (45, 3)) if group > 0 else ((45, 101), (45, 1))
    options = {"num_bits": bits, "symmetric": symmetric, "group_size": group}
    check_compressed(tmp_path, "pack-quantized", shape, grid, DTYPES[bits % 3], **options)


SCALES = {
    "tensor": ((1,), {}),
    "channel": ((40, 1), {}),
    "group": ((40, 3), {"group_size": 32}),
    "block": ((3, 2), {"block_structure": [16, 64]}),
}


@pytest.mark.parametrize("strategy", SCALES)
@pytest.mark.parametrize(
    ("layout", "kind", "symmetric"),
    [
        ("int-quantized", "int", True),
        ("naive-quantized", "int", False),
        ("float-quantized", "float", True),
    ],
)
def test_bytes_equal_compressed_tensors(tmp_path, strategy, layout, kind, symmetric):
    grid, options = SCALES[strategy]
    options = options | {"num_bits": 8, "type": kind, "symmetric": symmetric, "strategy": strategy}
    check_compressed(tmp_path, layout, (40, 96), grid, torch.bfloat16, **options)


def test_mxfp8_equals_compressed_tensors(tmp_path):
    options = {"num_bits": 8, "type": "float", "group_size": 32, "scale_dtype": torch.uint8}
    check_compressed(tmp_path, "mxfp8-quantized", (40, 96), (40, 3), torch.bfloat16, **options)


def test_fp8_blocks_may_overhang_the_edges(tmp_path):
    torch.manual_seed(0)
    codes, scale = torch.randn(200, 130).to(torch.float8_e4m3fn), torch.rand(2, 2)
    parts = {"weight": codes, "weight_scale_inv": scale, "activation_scale": torch.ones(())}
    folders.write_layer(tmp_path, parts, {"quant_method": "fp8"}, torch.float32)
    tensors = folders.opened(tmp_path).tensors
    expected = codes.float() * torch.kron(scale, torch.ones(128, 128))[:200, :130]
    assert set(tensors.infos) == {"layer.weight", "norm.weight"}
    assert torch.equal(tensors.read("layer.weight"), expected)


@pytest.mark.parametrize("bits", range(1, 33))
def test_a_bit_stream_reads_as_one_long_number_does(bits):
    seeded = random.Random(bits)
    count = seeded.randrange(1, 70)
    size = -(-count * bits // 32) * 4
    number = seeded.getrandbits(8 * size)
    words = torch.frombuffer(bytearray(number.to_bytes(size, "little")), dtype=torch.int32)
    expected = [number >> (index * bits) & (2**bits - 1) for index in range(count)]
    assert unpack_stream(words[None], bits, count).tolist() == [expected]
