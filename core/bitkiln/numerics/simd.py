"""A vector of 16 floats for kernels, on which arithmetic is written as for one.

Sums stay in registers, which makes a search several times faster than loops that the compiler
vectorizes. LLVM maps the type onto whatever vectors the processor has. Only kernels can call these.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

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


def _spread(builder: Any, value: Any) -> Any:
    empty = _vector(value.type)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, _INT(0)), empty, _INTS(None))


def _widened(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, _Vector):
        return value
    return _spread(builder, context.cast(builder, value, kind, types.float32))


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


def _zeros(context: Any) -> Any:
    return floats(), lambda *_: _FLOATS(None)


def _place(context: Any, builder: Any, kind: Any, array: Any, row: Any, column: Any) -> Any:
    """Where a vector starts in a row-major matrix, and how many values that row has left."""
    matrix = context.make_array(kind)(context, builder, array)
    width = builder.extract_value(matrix.shape, 1)
    start = builder.gep(matrix.data, [builder.add(builder.mul(row, width), column)])
    return start, builder.sub(width, column)


def _read(builder: Any, start: Any, left: Any) -> Any:
    """fp32, its bits, or bf16's. Past the row's end the lanes are zero."""
    kind = _vector(start.type.pointee)
    held, spare = (cgutils.alloca_once(builder, kind) for _ in range(2))
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), True) as (whole, part):
        with whole:
            builder.store(builder.load(builder.bitcast(start, kind.as_pointer()), align=1), held)
        with part:
            builder.store(kind(None), spare)
            cgutils.memcpy(builder, builder.bitcast(spare, start.type), start, left)
            builder.store(builder.load(spare), held)
    value = builder.load(held)
    if kind.element == ir.IntType(16):
        value = builder.shl(builder.zext(value, _INTS), _INTS([16] * LANES))
    return builder.bitcast(value, _FLOATS)


def _is_matrix(*kinds: Any) -> bool:
    return all(kind.ndim == 2 and kind.layout == "C" for kind in kinds)


def _load(context: Any, matrix: Any, row: Any, column: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _read(builder, *_place(context, builder, matrix, *values))

    return (floats(matrix, types.intp, types.intp), lower) if _is_matrix(matrix) else None


def _store(context: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """As fp32, or as whole numbers. Lanes past the row's end are dropped."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (start, left), lanes = _place(context, builder, matrix, *values[:3]), values[3]
        if matrix.dtype == types.uint8:
            lanes = builder.trunc(builder.fptosi(lanes, _INTS), _vector(start.type.pointee))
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


def _transpose(context: Any, matrix: Any, first: Any, column: Any, out: Any) -> Any:
    """Put a square of `matrix` into `out` [columns, 16], a row to a lane. The last row repeats."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, first, column, target = values
        height = builder.extract_value(context.make_array(matrix)(context, builder, array).shape, 0)
        rows, one = [], first.type(1)
        for lane in range(LANES):
            row = builder.add(first, first.type(lane))
            row = builder.select(
                builder.icmp_signed("<", row, height), row, builder.sub(height, one)
            )
            rows.append(_read(builder, *_place(context, builder, matrix, array, row, column)))
        halves = np.arange(2 * LANES).reshape(2, 2, -1).transpose(1, 2, 0).reshape(2, -1).tolist()
        for _ in range(4):
            pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
            rows = [builder.shuffle_vector(*pair, _INTS(half)) for pair in pairs for half in halves]
        start, _ = _place(context, builder, out, target, column, first.type(0))
        vectors = builder.bitcast(start, _FLOATS.as_pointer())
        for number, row in enumerate(rows):
            builder.store(row, builder.gep(vectors, [_INT(number)]), align=1)
        return context.get_dummy_value()

    signature = types.none(matrix, types.intp, types.intp, out)
    return (signature, lower) if _is_matrix(matrix, out) else None


where: Any = intrinsic(_where)
zeros: Any = intrinsic(_zeros)
load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
transpose: Any = intrinsic(_transpose)
