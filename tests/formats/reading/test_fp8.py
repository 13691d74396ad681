"""FP8 as makers publish it, against the arithmetic written out."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from formats.reading import folders

FP8 = {"quant_method": "fp8"}
SHAPE = (256, 384)


def spread(scale):
    """Over a matrix of `SHAPE`."""
    rows, columns = scale.shape
    return scale.repeat_interleave(SHAPE[0] // rows, 0).repeat_interleave(SHAPE[1] // columns, 1)


@pytest.mark.parametrize("scales", [(1, 1), (256, 1), (2, 3)])
def test_by_tensor_channel_or_block_alone_or_stacked(scales, tmp_path):
    torch.manual_seed(0)
    codes, scale = torch.randn(3, *SHAPE).to(torch.float8_e4m3fn), torch.rand(3, *scales)
    parts = {"weight": codes[0].clone(), "weight_scale": scale[0].clone()}
    parts |= {"down_proj": codes, "down_proj_scale_inv": scale}
    tensors = folders.opened(folders.write_layer(tmp_path, parts, FP8, torch.float32)).tensors
    expected = codes.float() * torch.stack(list(map(spread, scale)))
    assert set(tensors.infos) == {"layer.weight", "layer.down_proj", "norm.weight"}
    assert torch.equal(tensors.read("layer.weight"), expected[0])
    assert torch.equal(tensors.read("layer.down_proj"), expected)


def test_an_expert_in_four_bits_equals_transformers_mxfp4(tmp_path):
    torch.manual_seed(0)
    blocks, scale = torch.randint(256, (8, 2, 16)).byte(), torch.randint(120, 130, (8, 2)).byte()
    parts = {"weight": blocks.flatten(1).view(torch.int8), "scale": scale}
    tensors = folders.opened(folders.write_layer(tmp_path, parts, FP8)).tensors
    expected = convert_moe_packed_tensors(blocks[None], scale[None])[0].T
    assert torch.equal(tensors.read("layer.weight"), expected)
