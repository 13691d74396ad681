"""Launching the Triton kernels. Where they cannot run, callers do the same in torch."""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bitkiln.numerics.feedback.panel import Fit
from bitkiln.numerics.levels import GridSpec, Integers, midpoints, table_of

PANEL = 128
REFIT_GROUPS = (16, 32, 64, 128)
LARGEST_SEARCHED_GROUP = 1 << 14
_VALUES_PER_PROGRAM = 4096


def takes(tensor: Tensor) -> bool:
    return tensor.is_cuda and _works(tensor.device)


@cache
def _works(device: torch.device) -> bool:
    """Triton may be missing, lack a C compiler for its launcher, or not know the card."""
    ones = torch.ones(1, 1, 1, device=device)
    try:
        round_in_turn((0.0, 1.0), ones, ones.clone(), ones, ones, ones.clone(), ones.byte())
    except Exception:
        return False
    return True


def launch(name: str, programs: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernels = importlib.import_module("bitkiln.numerics.gpu.kernels")
    with torch.cuda.device_of(arguments[0]):
        getattr(kernels, name)[programs](*arguments, **constants)


@cache
def level_table(levels: tuple[float, ...], device: torch.device) -> tuple[Tensor, int]:
    """The levels with their lower bounds, and the search's depth. For integers, the ends and 0."""
    if isinstance(table_of(levels), Integers):
        return torch.tensor([levels[0], levels[-1]], dtype=torch.float32, device=device), 0
    depth = (len(levels) - 1).bit_length()
    spare = [float("inf")] * ((1 << depth) - len(levels))
    rows = [*levels, *spare, 0, *midpoints(levels), *spare]
    return torch.tensor(rows, dtype=torch.float32, device=device), depth


def round_in_turn(levels: tuple[float, ...], coupling: Tensor, *parts: Tensor) -> None:
    aims, _, _, residuals, _ = parts
    (layers, height, width), tile = aims.shape, _VALUES_PER_PROGRAM // PANEL
    table, depth = level_table(levels, aims.device)
    assert height <= PANEL and all(part.is_contiguous() for part in parts)
    arguments = *parts, *_strided(coupling), table, height, width
    programs = _tiles(width, tile), layers
    launch("round_in_turn", programs, *arguments, DEPTH=depth, ROWS=PANEL, TILE=tile)
    residuals.copy_(aims)


def round_group(grid: GridSpec, candidates: Tensor, coupling: Tensor, *parts: Tensor) -> None:
    importance, aims, live, residuals, codes, units, chosen = parts
    (layers, _, width), tried = aims.shape, _power_of_two(len(candidates))
    table, depth = level_table(grid.levels, candidates.device)
    tile = max(_VALUES_PER_PROGRAM // (grid.group * tried), 1)
    launch(
        "round_group",
        (_tiles(width, tile), layers),
        *(aims, live.view(torch.uint8), residuals, codes, aims.stride(0)),
        *(units, chosen, units.stride(0), *_strided(coupling)),
        *(*_strided(importance), candidates, len(candidates), table, width),
        *(grid.levels[0], grid.levels[-1], float(grid.max_level), *_step_range(grid)),
        DEPTH=depth,
        OFFSETS=grid.has_offsets,
        GROUP=grid.group,
        TRIED=tried,
        TILE=tile,
    )


def refit_panel(grid: GridSpec, fit: Fit, start: int, slopes: Tensor, hessian: Tensor) -> None:
    (layers, height, width), tile = slopes.shape, _VALUES_PER_PROGRAM // PANEL
    # A kernel needs an address even for what it does not read.
    offsets, units = fit.scales if fit.offsets is None else fit.offsets, fit.units or [fit.scales]
    by_group = fit.scales, offsets, units[0], units[-1], fit.mean, fit.curvature, fit.total
    assert all(tensor.is_contiguous() for tensor in (slopes, fit.levels, *by_group))
    launch(
        "refit_panel",
        (_tiles(width, tile), layers),
        *(slopes, *_strided(hessian), fit.levels, *by_group),
        *(start, height, fit.levels.shape[1], width, *_step_range(grid)),
        OFFSETS=grid.has_offsets,
        STEPS=bool(fit.units),
        SIGNED=grid.signed,
        GROUP=grid.group,
        TILE=tile,
    )


def search_groups(
    grid: GridSpec,
    weight: Tensor,
    importance: Tensor,
    emphasis: float,
    starts: Tensor,
    origins: Tensor | None,
    candidates: Any,
) -> tuple[Tensor, Tensor | None]:
    """The best scales and offsets, from the plain ones in `starts` and `origins`."""
    size, count, tried = _power_of_two(grid.group), starts.numel(), starts.new_tensor(candidates)
    table, depth = level_table(grid.levels, weight.device)
    tile = max(_VALUES_PER_PROGRAM // size, 1)
    origins = starts if origins is None else origins
    scales, offsets = weight.new_empty(2, *starts.shape)
    launch(
        "search_groups",
        (_tiles(count, tile),),
        *(weight, importance, starts.contiguous(), origins.contiguous(), scales, offsets),
        *(tried, len(tried), table, float(emphasis), count, grid.group, starts.shape[1]),
        DEPTH=depth,
        OFFSETS=grid.has_offsets,
        CAPPED=grid.caps_offsets,
        SIZE=size,
        TILE=tile,
    )
    return scales, offsets if grid.has_offsets else None


def _strided(tensor: Tensor) -> Sequence[Any]:
    """The tensor with a last stride of one, and its other strides."""
    tensor = tensor if tensor.stride(-1) == 1 else tensor.contiguous()
    return tensor, *tensor.stride()[:-1]


def _step_range(grid: GridSpec) -> tuple[float, float]:
    return float(grid.steps[0]), float(grid.steps[-1])


def _tiles(count: int, tile: int) -> int:
    return -(-count // tile)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
