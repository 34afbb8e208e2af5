"""Operations on float32 at raw addresses, and on a strip of them that stays in registers.

Nothing here checks bounds.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

# Eight vector registers, which is as many sums as it takes to keep both multipliers busy.
STRIP = 128 if binding.get_host_cpu_features().get("avx512f") else 64
_FLOAT, _INDEX = ir.FloatType(), ir.IntType(32)
_STRIP = ir.VectorType(_FLOAT, STRIP)
_EIGHT = ir.VectorType(_FLOAT, 8)
_floats = types.CPointer(types.float32)


class _StripType(types.Type):
    pass


@register_model(_StripType)
class _StripModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _STRIP)


_strip = _StripType("strip")


def _pointer(builder: Any, floats: Any, position: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(floats, [position]), kind.as_pointer())


def _shuffled(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(order))(order))


def _repeated(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, STRIP)(ir.Undefined)
    first = builder.insert_element(empty, value, _INDEX(0))
    return _shuffled(builder, first, first, [0] * STRIP)


@intrinsic
def floats_at(typing: Any, address: Any) -> Any:
    """The floats that start at this address, to be indexed like a flat array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], _FLOAT.as_pointer())

    return _floats(types.int64), emit


@intrinsic
def words_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], ir.IntType(64).as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


@intrinsic
def read_as(typing: Any, kind: Any, words: Any, start: Any) -> Any:
    """The 64-bit numbers from `words[start]` on, as a `NamedTuple` of this kind."""
    count = len(kind.instance_class._fields)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields = ir.ArrayType(ir.IntType(64), count)
        return builder.load(_pointer(builder, values[1], values[2], fields))

    result = types.NamedUniTuple(types.int64, count, kind.instance_class)
    return result(kind, words, types.intp), emit


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, count: Any) -> Any:
    """The address of room for `count` floats, aligned to a cache line. `count` is a constant."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(_FLOAT, count.literal_value))
        room.align = 64
        return builder.ptrtoint(room, ir.IntType(64))

    return types.int64(count), emit


@intrinsic
def zeros(typing: Any) -> Any:
    return _strip(), lambda *call: _STRIP(None)


@intrinsic
def load(typing: Any, floats: Any, position: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer(builder, values[0], values[1], _STRIP), align=4)

    return _strip(_floats, types.intp), emit


@intrinsic
def store(typing: Any, floats: Any, position: Any, strip: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _pointer(builder, values[0], values[1], _STRIP), align=4)

    return types.void(_floats, types.intp, _strip), emit


@intrinsic
def add_scaled(typing: Any, total: Any, factor: Any, strip: Any) -> Any:
    """`total + factor * strip`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total, factor, strip = values
        product = builder.fmul(_repeated(builder, factor), strip, flags=["contract"])
        return builder.fadd(total, product, flags=["contract"])

    return _strip(_strip, types.float32, _strip), emit


@intrinsic
def gated(typing: Any, strip: Any, gate: Any) -> Any:
    """Zero wherever `gate` is 0 or less. NaN passes, as it does torch's ReLU."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        strip, gate = values
        return builder.select(builder.fcmp_ordered("<=", gate, _STRIP(None)), _STRIP(None), strip)

    return _strip(_strip, _strip), emit


@intrinsic
def spliced(typing: Any, first: Any, count: Any, second: Any) -> Any:
    """`count` floats of the first strip, and then the rest of the second."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, count, second = values
        positions = ir.VectorType(_INDEX, STRIP)(list(range(STRIP)))
        is_first = builder.icmp_signed("<", positions, _repeated(builder, count))
        return builder.select(is_first, first, second)

    return _strip(_strip, types.int32, _strip), emit


@intrinsic
def nonzero_bits(typing: Any, floats: Any, position: Any) -> Any:
    """A bit for each of the next 64 floats, set if that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(_FLOAT, 64)
        numbers = builder.load(_pointer(builder, values[0], values[1], kind), align=4)
        return builder.bitcast(builder.fcmp_unordered("!=", numbers, kind(None)), ir.IntType(64))

    return types.int64(_floats, types.intp), emit


@intrinsic
def transpose_eight(
    typing: Any, out: Any, at: Any, stride: Any, source: Any, at_source: Any, source_stride: Any
) -> Any:
    """Writes eight rows of eight floats as eight columns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def rows_of(floats: Any, start: Any, stride: Any) -> list[Any]:
            starts = [builder.add(start, builder.mul(stride, stride.type(n))) for n in range(8)]
            return [_pointer(builder, floats, each, _EIGHT) for each in starts]

        rows = [builder.load(pointer, align=4) for pointer in rows_of(*values[3:])]
        # Swaps the off-diagonal blocks of size 4, then 2, then 1.
        for size in (4, 2, 1):
            upper = [8 + n - size if n & size else n for n in range(8)]
            lower = [8 + n if n & size else n + size for n in range(8)]
            for top in (n for n in range(8) if not n & size):
                pair = rows[top], rows[top + size]
                rows[top] = _shuffled(builder, *pair, upper)
                rows[top + size] = _shuffled(builder, *pair, lower)
        for row, pointer in zip(rows, rows_of(*values[:3]), strict=True):
            builder.store(row, pointer, align=4)

    place = (_floats, types.intp, types.intp)
    return types.void(*place, *place), emit


@intrinsic
def claim(typing: Any, counter: Any) -> Any:
    """Adds one to a counter that threads share, and gives what it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], ir.IntType(64)(1), "monotonic")

    return types.int64(types.CPointer(types.int64)), emit
