"""A vector of 16 floats for numba kernels, with the arithmetic operators of a number.

Sums stay in registers, which makes a search several times faster than loops that the compiler
vectorizes. LLVM maps the type onto whatever vectors the processor has. Only kernels can call these.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from bitkiln.compat.numba import cgutils

LANES = 16


def _vector(element: Any) -> Any:
    return ir.VectorType(element, LANES)


_INT = ir.IntType(32)
_FLOATS, _INTS, _BITS = map(_vector, (ir.FloatType(), _INT, ir.IntType(1)))


class _Vector(types.Type):  # type: ignore[misc]
    pass


floats, _mask = _Vector("floats"), _Vector("mask")
register_model(_Vector)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS if kind == floats else _BITS)
)


def _broadcast(builder: Any, value: Any) -> Any:
    empty = _vector(value.type)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, _INT(0)), empty, _INTS(None))


def _widened(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, _Vector):
        return value
    return _broadcast(builder, context.cast(builder, value, kind, types.float32))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _define(function: Any, count: int, result: Any, emit: Callable[..., Any]) -> None:
    """`function` of one vector, or of two operands of which one may be a number."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_widened(context, builder, *pair) for pair in pairs))

    def typed(*kinds: Any) -> Any:
        return result if any(isinstance(kind, _Vector) for kind in kinds) else None

    typer = (lambda a: typed(a)) if count == 1 else (lambda a, b: typed(a, b))
    type_callable(function)(lambda context: typer)
    mixed = [(_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)]
    for kinds in [(_Vector,)] if count == 1 else mixed:
        lower_builtin(function, *kinds)(lower)


for _function in (operator.add, operator.iadd):
    _define(_function, 2, floats, ir.IRBuilder.fadd)
_define(operator.sub, 2, floats, ir.IRBuilder.fsub)
_define(operator.mul, 2, floats, ir.IRBuilder.fmul)
_define(operator.truediv, 2, floats, ir.IRBuilder.fdiv)
_define(operator.and_, 2, _mask, ir.IRBuilder.and_)
_define(operator.gt, 2, _mask, lambda b, x, y: b.fcmp_ordered(">", x, y))
_define(max, 2, floats, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
_define(min, 2, floats, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
_define(abs, 1, floats, lambda b, x: _call(b, "llvm.fabs.v16f32", _FLOATS, x))


def _unary(name: str) -> Any:
    def typed(context: Any, x: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            suffix = "v16f32" if x == floats else "f32"
            return _call(builder, f"llvm.{name}.{suffix}", values[0].type, *values)

        kind = floats if x == floats else types.float32
        return kind(kind), lower

    return intrinsic(typed)


rint: Any = _unary("rint")
sqrt: Any = _unary("sqrt")


def _where(context: Any, condition: Any, yes: Any, no: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if condition == _mask:
            pairs = zip(values, signature.args, strict=True)
            values = [_widened(context, builder, *pair) for pair in pairs]
        return builder.select(*values)

    return (floats if condition == _mask else yes)(condition, yes, no), lower


def _binade(context: Any, x: Any) -> Any:
    """The power of two at or below each magnitude."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        exponents = builder.and_(builder.bitcast(values[0], _INTS), _INTS([0x7F800000] * LANES))
        return builder.bitcast(exponents, _FLOATS)

    return floats(floats), lower


def _with_code(context: Any, words: Any, code: Any, up: Any, down: Any) -> Any:
    """OR an integer, shifted left by `up` and right by `down`, into lanes that hold raw bits."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        up, down = (_broadcast(builder, shift) for shift in values[2:])
        bits = builder.lshr(builder.shl(builder.fptosi(values[1], _INTS), up), down)
        return builder.bitcast(builder.or_(builder.bitcast(values[0], _INTS), bits), _FLOATS)

    return floats(floats, floats, types.int32, types.int32), lower


def _zeros(context: Any) -> Any:
    return floats(), lambda *_: _FLOATS(None)


def _place(context: Any, builder: Any, kind: Any, array: Any, row: Any, column: Any) -> Any:
    """Where a vector starts in a row-major matrix, and how many values that row has left."""
    matrix = context.make_array(kind)(context, builder, array)
    width = builder.extract_value(matrix.shape, 1)
    start = builder.gep(matrix.data, [builder.add(builder.mul(row, width), column)])
    return start, builder.sub(width, column)


def _read(builder: Any, start: Any, left: Any) -> Any:
    """Load fp32 values, or the bits of fp32 or bf16. Lanes past the row's end are zero."""
    kind = _vector(start.type.pointee)
    held, spare = (cgutils.alloca_once(builder, kind) for _ in range(2))
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), True) as (whole, part):
        with whole:
            builder.store(builder.load(builder.bitcast(start, kind.as_pointer()), align=1), held)
        with part:
            builder.store(kind(None), spare)
            cgutils.memcpy(builder, builder.bitcast(spare, start.type), start, left)
            builder.store(builder.load(spare), held)
    return _from_stored(builder, builder.load(held))


def _from_stored(builder: Any, value: Any) -> Any:
    if value.type.element == ir.IntType(16):
        value = builder.shl(builder.zext(value, _INTS), _INTS([16] * LANES))
    return builder.bitcast(value, _FLOATS)


def _to_stored(builder: Any, kind: Any, lanes: Any) -> Any:
    if kind.dtype == types.uint8:
        return builder.trunc(builder.fptosi(lanes, _INTS), _vector(ir.IntType(8)))
    return lanes


def _is_matrix(*kinds: Any) -> bool:
    return all(kind.ndim == 2 and kind.layout == "C" for kind in kinds)


def _load(context: Any, matrix: Any, row: Any, column: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _read(builder, *_place(context, builder, matrix, *values))

    return (floats(matrix, types.intp, types.intp), lower) if _is_matrix(matrix) else None


def _store(context: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """Store as fp32, or as integers. Lanes past the row's end are dropped."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, left = _place(context, builder, matrix, *values[:3])
        lanes = _to_stored(builder, matrix, values[3])
        spare = cgutils.alloca_once(builder, lanes.type)
        fits = builder.icmp_signed(">=", left, left.type(LANES))
        with builder.if_else(fits, True) as (whole, part):
            with whole:
                builder.store(lanes, builder.bitcast(start, spare.type), align=1)
            with part:
                builder.store(lanes, spare)
                cgutils.memcpy(builder, start, builder.bitcast(spare, start.type), left)
        return context.get_dummy_value()

    signature = types.none(matrix, types.intp, types.intp, floats)
    return (signature, lower) if _is_matrix(matrix) else None


def _run_at(context: Any, builder: Any, kind: Any, array: Any, row: Any) -> Any:
    start = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(start, _vector(start.type.pointee).as_pointer()), [row])


def _load_run(context: Any, matrix: Any, row: Any) -> Any:
    """The nth run of 16 values. It checks no bounds, so it is faster than `load`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        row = builder.load(_run_at(context, builder, matrix, *values), align=1)
        return _from_stored(builder, row)

    return (floats(matrix, types.intp), lower) if _is_matrix(matrix) else None


def _store_run(context: Any, matrix: Any, row: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = _to_stored(builder, matrix, values[2])
        builder.store(lanes, _run_at(context, builder, matrix, *values[:2]), align=1)
        return context.get_dummy_value()

    return (types.none(matrix, types.intp, floats), lower) if _is_matrix(matrix) else None


def _shuffle(builder: Any, one: Any, other: Any, picks: tuple[int, ...]) -> Any:
    """Shuffle each run of four lanes. `picks` index `one`'s four lanes followed by `other`'s."""
    lanes = [run + pick % 4 + pick // 4 * LANES for run in range(0, LANES, 4) for pick in picks]
    return builder.shuffle_vector(one, other, _INTS(lanes))


def _joined(builder: Any, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    halves = _joined(builder, parts[: len(parts) // 2]), _joined(builder, parts[len(parts) // 2 :])
    size = 2 * halves[0].type.count
    return builder.shuffle_vector(*halves, ir.VectorType(_INT, size)(list(range(size))))


def _transpose(context: Any, matrix: Any, first: Any, column: Any, out: Any) -> Any:
    """Put 16 bytes of 16 rows into `out` [columns, 16], a row to a lane. The last row repeats.

    Values move only within runs of 16 bytes, which every processor does quickly.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, first, column, target = values
        height = builder.extract_value(context.make_array(matrix)(context, builder, array).shape, 0)
        runs, last = [], builder.sub(height, first.type(1))
        for lane in range(LANES):
            row = builder.add(first, first.type(lane))
            row = builder.select(builder.icmp_signed("<", row, height), row, last)
            start, _ = _place(context, builder, matrix, array, row, column)
            words = builder.bitcast(start, ir.VectorType(_INT, 4).as_pointer())
            runs.append(builder.load(words, align=1))
        a, b, c, d = (_joined(builder, runs[place::4]) for place in range(4))
        columns = []
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7)):
            pair = _shuffle(builder, a, b, picks), _shuffle(builder, c, d, picks)
            columns += [_shuffle(builder, *pair, half) for half in ((0, 1, 4, 5), (2, 3, 6, 7))]
        if matrix.dtype == types.uint16:
            shift, high = _INTS([16] * LANES), _INTS([-1 << 16] * LANES)
            columns = [x for w in columns for x in (builder.shl(w, shift), builder.and_(w, high))]
        vectors = _run_at(context, builder, out, target, column)
        for number, bits in enumerate(columns):
            place = builder.gep(vectors, [_INT(number)])
            builder.store(builder.bitcast(bits, _FLOATS), place, align=1)
        return context.get_dummy_value()

    signature = types.none(matrix, types.intp, types.intp, out)
    return (signature, lower) if _is_matrix(matrix, out) else None


where: Any = intrinsic(_where)
binade: Any = intrinsic(_binade)
with_code: Any = intrinsic(_with_code)
zeros: Any = intrinsic(_zeros)
load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
load_run: Any = intrinsic(_load_run)
store_run: Any = intrinsic(_store_run)
transpose: Any = intrinsic(_transpose)
