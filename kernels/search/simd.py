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


def _add_pairs(builder: Any, first: Any, second: Any) -> Any:
    """A vector of the sums of neighbouring lanes: those of `first`, and then those of `second`."""
    count = first.type.count
    even, odd = (ir.VectorType(_INT32, count)(list(range(start, 2 * count, 2))) for start in (0, 1))
    return builder.add(builder.shuffle_vector(first, second, even), builder.shuffle_vector(first, second, odd))


@intrinsic
def four_code_products(typing_context: Any, codes: Any, rows: Any, at: Any, queries: Any, q: Any, out: Any) -> Any:
    """`out[at:at + 4] = codes[rows[at:at + 4]] @ queries[q]`, for int8 and int16 widths that are multiples of 32.

    Adding neighbouring products first is the shape that LLVM turns into one instruction (`vpmaddwd` on x86).
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        numbers, results = (context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in (1, 5))
        query, width = _row_start(context, builder, signature.args[3], *arguments[3:5])
        four = builder.zext(_load(builder, numbers, arguments[2], _INT32, 4), ir.VectorType(width.type, 4))
        chosen = [builder.extract_element(four, _INT32(i)) for i in range(4)]
        starts = [_row_start(context, builder, signature.args[0], arguments[0], row)[0] for row in chosen]
        wide = ir.VectorType(_INT32, 16)
        totals = [cgutils.alloca_once_value(builder, ir.VectorType(_INT32, 8)(None)) for _ in starts]
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(32)) as (column, _):
            for offset in (column, builder.add(column, width.type(16))):
                right = builder.sext(_load(builder, query, offset, ir.IntType(16), 16), wide)
                for start, total in zip(starts, totals, strict=True):
                    products = builder.mul(builder.sext(_load(builder, start, offset, _INT8, 16), wide), right)
                    pairs = builder.add(*(_pick(builder, products, range(first, 16, 2)) for first in (0, 1)))
                    builder.store(builder.add(builder.load(total), pairs), total)
        a, b, c, d = (
            builder.add(*(_pick(builder, builder.load(total), range(first, first + 4)) for first in (0, 4)))
            for total in totals
        )
        sums = _add_pairs(builder, _add_pairs(builder, a, b), _add_pairs(builder, c, d))
        builder.store(sums, builder.bitcast(builder.gep(results, [arguments[2]]), sums.type.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.void(codes, rows, types.int64, queries, types.int64, out), generate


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
        sums = builder.load(total)
        for half in (16, 8, 4, 2, 1):
            sums = builder.fadd(_pick(builder, sums, range(half)), _pick(builder, sums, range(half, 2 * half)))
        return builder.extract_element(sums, _INT32(0))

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
