"""Unaligned loads and stores of several bytes at once. Nothing here checks bounds."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_WORD, _SIXTEEN_BYTES = ir.IntType(64), ir.VectorType(ir.IntType(8), 16)
_THIRTY_TWO_BYTES = ir.VectorType(ir.IntType(8), 32)
_FOUR_FLOATS = ir.VectorType(ir.FloatType(), 4)


def _pointer(context: Any, builder: Any, call: Any, index: int, kind: Any) -> Any:
    """A pointer into the array that is argument `index`, at the position in the next argument."""
    signature, values = call
    array = context.make_array(signature.args[index])(context, builder, values[index])
    return builder.bitcast(builder.gep(array.data, [values[index + 1]]), kind.as_pointer())


@intrinsic
def word(typing: Any, array: Any, position: Any) -> Any:
    """Reads eight bytes as a little-endian number."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(_pointer(context, builder, call, 0, _WORD), align=1)

    return types.int64(array, types.intp), emit


@intrinsic
def set_word(typing: Any, array: Any, position: Any, value: Any) -> Any:
    """Writes a number as eight little-endian bytes."""

    def emit(context: Any, builder: Any, *call: Any) -> None:
        builder.store(call[1][2], _pointer(context, builder, call, 0, _WORD), align=1)

    return types.void(array, types.intp, types.int64), emit


@intrinsic
def add_sixteen(
    typing: Any, out: Any, at: Any, left: Any, at_left: Any, right: Any, at_right: Any
) -> Any:
    """Writes the bytewise sums of sixteen bytes of `left` and of `right` to `out`."""

    def emit(context: Any, builder: Any, *call: Any) -> None:
        target, *sources = (_pointer(context, builder, call, n, _SIXTEEN_BYTES) for n in (0, 2, 4))
        builder.store(builder.add(*(builder.load(s, align=1) for s in sources)), target, align=1)

    return types.void(out, types.intp, left, types.intp, right, types.intp), emit


@intrinsic
def blend_colours(
    typing: Any, out: Any, at: Any, line: Any, start: Any, weights: Any, first: Any, taps: Any
) -> Any:
    """Writes the weighted sum of `len(taps)` neighbouring RGB pixels of `line` to `out`.

    It works on four floats at a time, so it reads and writes one more than a pixel has.
    """

    def emit(context: Any, builder: Any, *call: Any) -> None:
        pixels, shares = (_pointer(context, builder, call, n, ir.FloatType()) for n in (2, 4))
        number, total = ir.IntType(32), _FOUR_FLOATS([0.0] * 4)
        for tap in range(len(taps)):
            pixel = builder.gep(pixels, [number(3 * tap)])
            pixel = builder.load(builder.bitcast(pixel, _FOUR_FLOATS.as_pointer()), align=4)
            share = builder.load(builder.gep(shares, [number(tap)]))
            share = builder.insert_element(total, share, number(0))
            share = builder.shuffle_vector(share, share, ir.VectorType(number, 4)([0] * 4))
            term = builder.fmul(pixel, share, flags=["contract"])
            total = builder.fadd(total, term, flags=["contract"])
        builder.store(total, _pointer(context, builder, call, 0, _FOUR_FLOATS), align=4)

    return types.void(out, types.intp, line, types.intp, weights, types.intp, taps), emit


@intrinsic
def copy_thirty_two(typing: Any, out: Any, at: Any, source: Any, at_source: Any) -> Any:
    """Copies thirty-two bytes of `source` to `out`."""

    def emit(context: Any, builder: Any, *call: Any) -> None:
        target, origin = (_pointer(context, builder, call, n, _THIRTY_TWO_BYTES) for n in (0, 2))
        builder.store(builder.load(origin, align=1), target, align=1)

    return types.void(out, types.intp, source, types.intp), emit


@intrinsic
def differ_in_thirty_two(typing: Any, left: Any, at_left: Any, right: Any, at_right: Any) -> Any:
    """Whether thirty-two bytes of `left` and of `right` differ."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        places = (_pointer(context, builder, call, n, _THIRTY_TWO_BYTES) for n in (0, 2))
        differ = builder.icmp_unsigned("!=", *(builder.load(each, align=1) for each in places))
        return builder.icmp_unsigned(
            "!=", builder.bitcast(differ, ir.IntType(32)), ir.IntType(32)(0)
        )

    return types.boolean(left, types.intp, right, types.intp), emit


@intrinsic
def trailing_zeros(typing: Any, value: Any) -> Any:
    """How many of a number's lowest bits are zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit
