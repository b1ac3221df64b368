"""The few machine operations that Numba's own code does not reach, written as portable LLVM."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT8, _INT32, _FLOAT = ir.IntType(8), ir.IntType(32), ir.FloatType()


def _row_start(context: Any, builder: Any, array_type: Any, array: Any, row: Any) -> tuple[Any, Any]:
    """The address of a row of a C-ordered matrix, and its length."""
    matrix = context.make_array(array_type)(context, builder, array)
    width = builder.extract_value(matrix.shape, 1)
    return builder.gep(matrix.data, [builder.mul(row, width)]), width


def _load(builder: Any, start: Any, offset: Any, element: Any, count: int) -> Any:
    return builder.load(
        builder.bitcast(builder.gep(start, [offset]), ir.VectorType(element, count).as_pointer()), align=1
    )


def _pick(builder: Any, vector: Any, lanes: range) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))


def _sum_lanes(builder: Any, vector: Any, add: Any) -> Any:
    while (count := vector.type.count) > 1:
        vector = add(_pick(builder, vector, range(count // 2)), _pick(builder, vector, range(count // 2, count)))
    return builder.extract_element(vector, _INT32(0))


@intrinsic
def code_product(typing_context: Any, codes: Any, row: Any, queries: Any, q: Any) -> Any:
    """`codes[row] @ queries[q]` for int8 and int16 matrices whose width is a multiple of 64.

    Adding neighbouring products first is the shape that LLVM turns into one instruction (`vpmaddwd` on x86).
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, width = _row_start(context, builder, signature.args[0], *arguments[:2])
        right, _ = _row_start(context, builder, signature.args[2], *arguments[2:])
        wide = ir.VectorType(_INT32, 16)
        total = cgutils.alloca_once_value(builder, ir.Constant(ir.VectorType(_INT32, 8), None))
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(64)) as (column, _):
            for part in range(0, 64, 16):
                at = builder.add(column, width.type(part))
                products = builder.mul(
                    builder.sext(_load(builder, left, at, _INT8, 16), wide),
                    builder.sext(_load(builder, right, at, ir.IntType(16), 16), wide),
                )
                pairs = builder.add(
                    _pick(builder, products, range(0, 16, 2)), _pick(builder, products, range(1, 16, 2))
                )
                builder.store(builder.add(builder.load(total), pairs), total)
        return _sum_lanes(builder, builder.load(total), builder.add)

    return types.int32(codes, types.int64, queries, types.int64), generate


@intrinsic
def half_product(typing_context: Any, halves: Any, row: Any, queries: Any, q: Any) -> Any:
    """`halves[row] @ queries[q]`, for half-precision bits held as int16 and float32 values up to 1.

    A half's bits, moved into a float's places, are its value times 2**-112. That needs no instruction that a CPU may
    lack. The order of the sums is fixed, so every machine gives the same bits.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, width = _row_start(context, builder, signature.args[0], *arguments[:2])
        right, _ = _row_start(context, builder, signature.args[2], *arguments[2:])
        bits, floats = ir.VectorType(_INT32, 32), ir.VectorType(_FLOAT, 32)
        total = cgutils.alloca_once_value(builder, ir.Constant(floats, None))
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(32)) as (column, _):
            moved = builder.shl(builder.sext(_load(builder, left, column, ir.IntType(16), 32), bits), bits([13] * 32))
            small = builder.bitcast(builder.and_(moved, bits([0x8FFFE000] * 32)), floats)
            products = builder.fmul(
                builder.fmul(small, floats([2.0**112] * 32)), _load(builder, right, column, _FLOAT, 32)
            )
            builder.store(builder.fadd(builder.load(total), products), total)
        return _sum_lanes(builder, builder.load(total), builder.fadd)

    return types.float32(halves, types.int64, queries, types.int64), generate


@intrinsic
def prefetch_row(typing_context: Any, matrix: Any, row: Any) -> Any:
    """Start loading a row of a C-ordered matrix into the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, width = _row_start(context, builder, signature.args[0], *arguments)
        address = _INT8.as_pointer()
        hint = builder.module.declare_intrinsic(
            "llvm.prefetch.p0", fnty=ir.FunctionType(ir.VoidType(), [address, _INT32, _INT32, _INT32])
        )
        line = width.type(512 // signature.args[0].dtype.bitwidth)
        with cgutils.for_range_slice(builder, width.type(0), width, line) as (column, _):
            builder.call(
                hint, [builder.bitcast(builder.gep(start, [column]), address), _INT32(0), _INT32(3), _INT32(1)]
            )
        return context.get_dummy_value()

    return types.void(matrix, types.int64), generate


@intrinsic
def trailing_zeros(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate
