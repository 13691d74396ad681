"""Unpacking and scaling that several formats share."""

import math

import torch
from torch.nn.functional import pad

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of a 4-bit float."""
_SLAB = 1 << 20


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack_stream(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` unsigned codes of each row of int32 words, lowest bits first."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        fields = [(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return torch.stack(fields, -1).flatten(-2)[..., :count]
    # Eight codes take a whole number of bytes, so each of the eight has a fixed place.
    runs = -(-count // 8)
    data = pad(data, (0, runs * bits - data.shape[-1])).unflatten(-1, (runs, bits))
    narrow, wide = (torch.uint8, torch.int16) if bits < 8 else (torch.int64, torch.int64)
    codes = data.new_empty((*data.shape[:-1], 8), dtype=narrow)
    for place in range(8):
        first, shift = divmod(place * bits, 8)
        value = data[..., first].to(wide)
        for byte in range(1, math.ceil((shift + bits) / 8)):
            value |= data[..., first + byte].to(wide) << 8 * byte
        codes[..., place] = (value >> shift) & (2**bits - 1)
    return torch.flatten(codes, -2)[..., :count]


def look_up_nibbles(data: torch.Tensor, values: torch.Tensor, high_first: bool) -> torch.Tensor:
    """Two of the 16 float32 `values` for each byte, as one flat tensor."""
    byte = torch.arange(256, device=data.device)
    high, low = values[byte >> 4], values[byte & 15]
    # A pair moves as one 64-bit item, which is several times faster than a row of two.
    pairs = torch.stack((high, low) if high_first else (low, high), 1).view(torch.int64).flatten()
    data = data.flatten()
    found = pairs.new_empty(len(data))
    for piece, out in zip(data.split(_SLAB), found.split(_SLAB), strict=True):
        torch.index_select(pairs, 0, piece.int(), out=out)
    return found.view(torch.float32)


def look_up_fp4(packed: torch.Tensor) -> torch.Tensor:
    """Two E2M1 numbers to a byte, the low one first."""
    table = torch.tensor([*E2M1, *(-size for size in E2M1)], dtype=torch.float32, device="cpu")
    return look_up_nibbles(packed, table, high_first=False)


def scale_tiles(
    values: torch.Tensor,
    scale: torch.Tensor,
    zero: torch.Tensor | None,
    tile: tuple[int, int],
) -> torch.Tensor:
    """(values - zero) x scale in the scale's dtype, one of each per tile. Reuses `values`."""
    rows, columns = values.shape
    height, width = min(tile[0], rows), min(tile[1], columns)
    down, across = -(-rows // height), -(-columns // width)
    values = values.to(scale.dtype)
    if rows % height or columns % width:
        values = pad(values, (0, -columns % width, 0, -rows % height))
    tiles = values.reshape(down, height, across, width)
    if zero is not None:
        tiles.sub_(zero.to(scale.dtype).reshape(down, 1, across, 1))
    tiles.mul_(scale.reshape(down, 1, across, 1))
    return tiles.reshape(down * height, across * width)[:rows, :columns]


def scale_columns(
    values: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None, groups: torch.Tensor
) -> torch.Tensor:
    """As `scale_tiles`, where `groups` names each column's group."""
    values = values.to(scale.dtype)
    if zero is not None:
        values.sub_(zero.to(scale.dtype)[:, groups])
    return values.mul_(scale[:, groups])


def describe_tile(tile: tuple[int, int]) -> str:
    return f"groups of {tile[1]}" if tile[0] == 1 else f"blocks of {tile[0]}x{tile[1]}"
