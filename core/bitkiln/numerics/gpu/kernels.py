"""The solver's loops in Triton. Each has a torch version, and `gpu` launches them.

A program takes a tile of outputs of one layer. A name in capitals is fixed when a kernel compiles,
and one that ends in `_by` is a stride.
"""

import triton
import triton.language as tl


@triton.jit
def _nearest(x, table, DEPTH: tl.constexpr):
    """A level and its code. `table` is `gpu.level_table`'s, and a depth of 0 means integers."""
    if DEPTH == 0:
        level = tl.minimum(tl.maximum(tl.floor(x + 0.5), tl.load(table)), tl.load(table + 1))
        code = (level - tl.load(table)).to(tl.int32)
    else:
        code = tl.zeros(x.shape, tl.int32)
        for step in tl.static_range(DEPTH):
            above = code + (1 << (DEPTH - 1 - step))
            code = tl.where(x > tl.load(table + (1 << DEPTH) + above), above, code)
        level = tl.load(table + code)
    return level, code


@triton.jit
def _reciprocal(x):
    large = tl.abs(x) > 1e-30
    return tl.where(large, 1 / tl.where(large, x, 1.0), 0.0)


@triton.jit
def _on_steps(values, unit, fewest, most):
    return tl.minimum(tl.maximum(tl.floor(values * _reciprocal(unit) + 0.5), fewest), most) * unit


@triton.jit
def round_in_turn(
    aims, scales, factors, residuals, codes, coupling, layer_by, row_by, table, height, width,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    layer, rows = tl.program_id(1).to(tl.int64), tl.arange(0, ROWS)
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside, at = outputs < width, layer * height * width + outputs
    held = (rows < height)[:, None] & inside[None, :]
    moved = tl.load(aims + at[None, :] + rows[:, None] * width, held, 0.0)
    shares = coupling + layer * layer_by + rows * row_by
    for row in range(height):
        aim = tl.sum(tl.where(rows[:, None] == row, moved, 0.0), 0)
        level, code = _nearest(aim * tl.load(factors + at, inside, 0.0), table, DEPTH)
        error = tl.load(residuals + at, inside, 0.0) - level * tl.load(scales + at, inside, 0.0)
        # The result goes to `aims`, since other threads may still have to read the residual.
        tl.store(aims + at, error, inside)
        tl.store(codes + at, code.to(tl.uint8), inside)
        moved += tl.load(shares + row, rows < height, 0.0)[:, None] * error[None, :]
        at += width


@triton.jit
def round_group(
    aims, live, residuals, codes, layer_by, units, chosen, units_by, coupling, coupling_by, row_by,
    importance, importance_by, candidates, count, table, width, lowest, highest, peak, fewest, most,
    DEPTH: tl.constexpr, OFFSETS: tl.constexpr, GROUP: tl.constexpr, TRIED: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Tensors here are [rows, outputs, candidates]."""
    layer, rows, tried = tl.program_id(1).to(tl.int64), tl.arange(0, GROUP), tl.arange(0, TRIED)
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside, start, own = outputs < width, layer * layer_by + outputs, layer * units_by + outputs
    places = start[None, :] + rows[:, None] * width
    given = tl.load(aims + places, inside[None, :], 0.0)
    values = given * tl.load(live + places, inside[None, :], 0)
    low, high = tl.minimum(tl.min(values, 0), 0.0)[:, None], tl.max(values, 0)[:, None]
    plain = (
        (high - low) / (highest - lowest) if OFFSETS else tl.where(high > -low, high, low) / peak
    )
    number = tl.minimum(tried, count - 1)[None, :]
    unit = tl.load(units + own, inside, 0.0)[:, None]
    scale = _on_steps(plain * tl.load(candidates + 2 * number), unit, fewest, most)
    unit = tl.load(units + own + width, inside, 0.0)[:, None]
    ideal = low + plain * (tl.load(candidates + 2 * number + 1) - lowest)
    offset = _on_steps(ideal, unit, fewest, most)
    shares = coupling + layer * coupling_by + rows * row_by
    first = tried[None, :] == 0
    # A second round repeats the best candidate, to write its codes and residuals.
    for final in tl.static_range(2):
        moved, factor = given[:, :, None] - offset[None, :, :], _reciprocal(scale)
        cost = tl.zeros((TILE, TRIED), tl.float32)
        for row in range(GROUP):
            at = start + row * width
            aim = tl.sum(tl.where(rows[:, None, None] == row, moved, 0.0), 0)
            level, code = _nearest(
                aim * factor * tl.load(live + at, inside, 0)[:, None], table, DEPTH
            )
            miss = aim - level * scale
            cost += tl.load(importance + layer * importance_by + row) * miss * miss
            error = tl.load(residuals + at, inside, 0.0)[:, None] - offset - level * scale
            moved += tl.load(shares + row)[:, None, None] * error[None, :, :]
            if final:
                tl.debug_barrier()
                tl.store(residuals + at, tl.sum(tl.where(first, error, 0.0), 1), inside)
                tl.store(codes + at, tl.max(code, 1).to(tl.uint8), inside)
        best = tried[None, :] == tl.argmin(cost, 1)[:, None]
        scale = tl.sum(tl.where(best, scale, 0.0), 1)[:, None] + 0 * scale
        offset = tl.sum(tl.where(best, offset, 0.0), 1)[:, None] + 0 * offset
    tl.store(chosen + own, tl.max(scale, 1), inside)
    tl.store(chosen + own + width, tl.max(offset, 1), inside)


@triton.jit
def refit_panel(
    slopes, hessian, layer_by, row_by, levels, scales, offsets, units, offset_units, means,
    curvatures, totals, start, height, inputs, width, fewest, most,
    OFFSETS: tl.constexpr, STEPS: tl.constexpr, SIGNED: tl.constexpr, GROUP: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    layer, rows = tl.program_id(1).to(tl.int64), tl.arange(0, GROUP)
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = outputs < width
    tile, held = rows[:, None] * width + outputs[None, :], inside[None, :]
    slopes += layer * height * width
    inner = hessian + layer * layer_by + rows[:, None] * row_by + rows[None, :]
    for first in range(0, height, GROUP):
        slope = tl.load(slopes + first * width + tile, held, 0.0)
        if GROUP < 128:
            for earlier in range(0, first, GROUP):
                moves = tl.load(slopes + earlier * width + tile, held, 0.0)
                slope -= tl.dot(
                    tl.load(inner + first * row_by + earlier), moves, input_precision="ieee"
                )
        row = layer * inputs + start + first
        at, total = row // GROUP * width + outputs, tl.load(totals + row // GROUP)
        level = tl.load(levels + row * width + tile, held, 0.0)
        scale, mean = tl.load(scales + at, inside, 0.0), tl.load(means + at, inside, 0.0)
        curvature = tl.load(curvatures + at, inside, 0.0)
        step = tl.sum(level * slope, 0) * _reciprocal(curvature)
        shift, offset = 0 * step, 0 * step
        if OFFSETS:
            shift, offset = tl.sum(slope, 0) / total, tl.load(offsets + at, inside, 0.0)
        if STEPS:
            unit, ideal_step, ideal_shift = tl.load(units + at, inside, 0.0), step, shift
            offset_unit = tl.load(offset_units + at, inside, 0.0)
            least = float("inf") + 0 * step
            # Try no move, the nearest whole step, and its two neighbours.
            for number in tl.static_range(4):
                aim = scale + ideal_step + (number - 2) * unit
                tried = (_on_steps(aim, unit, fewest, most) - scale) * (number > 0)
                still, moved = offset - mean * tried, 0 * tried
                if OFFSETS:
                    moved = _on_steps(still + ideal_shift, offset_unit, fewest, most) - still
                error = curvature * (tried - ideal_step) * (tried - ideal_step)
                error += total * (moved - ideal_shift) * (moved - ideal_shift)
                step, shift = (
                    tl.where(error < least, tried, step),
                    tl.where(error < least, moved, shift),
                )
                least = tl.minimum(error, least)
        elif not SIGNED:
            step = tl.maximum(step, -0.5 * tl.abs(scale))
        tl.debug_barrier()
        tl.store(scales + at, scale + step, inside)
        if OFFSETS:
            tl.store(offsets + at, offset + shift - mean * step, inside)
        tl.store(slopes + first * width + tile, level * step[None, :] + shift[None, :], held)
        tl.debug_barrier()


@triton.jit
def search_groups(
    groups, importance, starts, origins, scales, offsets, candidates, count, table, emphasis,
    total_groups, size, per_row,
    DEPTH: tl.constexpr, OFFSETS: tl.constexpr, CAPPED: tl.constexpr, SIZE: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of groups."""
    at, columns = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, SIZE)
    inside = at < total_groups
    held = inside[:, None] & (columns < size)[None, :]
    x = tl.load(groups + at[:, None] * size + columns[None, :], held, 0.0)
    w = tl.load(importance + (at % per_row)[:, None] * size + columns[None, :], held, 0.0)
    w *= 1 + tl.abs(x) * (emphasis / tl.sqrt(tl.sum(x * x, 1) / size + 1e-30))[:, None]
    start = tl.load(starts + at, inside, 0.0)
    origin, total, mean, best = 0 * start, 0 * start, 0 * start, 0 * start
    if OFFSETS:
        origin, total = tl.load(origins + at, inside, 0.0), _reciprocal(tl.sum(w, 1))
        mean = tl.sum(w * x, 1) * total
        x -= mean[:, None]
    if CAPPED:
        best -= float("inf")
    scale, offset = start, origin
    for number in range(count):
        factor = _reciprocal(start * tl.load(candidates + 2 * number))
        shift = (mean - origin - start * tl.load(candidates + 2 * number + 1)) * factor
        level, _ = _nearest(x * factor[:, None] + shift[:, None], table, DEPTH)
        along, across = tl.sum(w * level * x, 1), tl.sum(w * level * level, 1)
        levels = tl.sum(w * level, 1)
        spread = across - levels * levels * total
        refit = along * _reciprocal(spread)
        varied = spread > 1e-5 * across
        gain = tl.where(varied, along * refit, -float("inf"))
        fitted = tl.where(varied, mean - refit * levels * total, mean)
        if CAPPED:
            above, moment = fitted > 0, along + mean * levels
            refit = tl.where(above, moment * _reciprocal(across), refit)
            gain = tl.where(above, moment * refit - mean * mean * _reciprocal(total), gain)
            fitted = tl.minimum(fitted, 0.0)
        better = gain > best
        best, scale = tl.where(better, gain, best), tl.where(better, refit, scale)
        offset = tl.where(better, fitted, offset)
    tl.store(scales + at, scale, inside)
    tl.store(offsets + at, offset, inside)
