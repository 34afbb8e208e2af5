"""Turns what parsers give (lists, arrays, Arrow arrays) into flat, rectangular columns."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names
from offline_rl.core.columns import Column, Columns
from offline_rl.core.images import BadRowError
from offline_rl.core.specs import Array
from offline_rl.data.containers import packed

_MISSING = "expected a value, but it is empty"


def to_columns(name: str, values: Any) -> Columns:
    """One column for each leaf of `values`. Raises `BadRowError` at the first row that is off."""
    column_names.check_nesting(name)
    if isinstance(values, Mapping | tuple):
        leaves = column_names.flatten(name, values).items()
        return {path: c for key, leaf in leaves for path, c in to_columns(key, leaf).items()}
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _from_arrow(name, values)
    if isinstance(values, list):
        return _from_list(name, values)
    array = np.asarray(values)
    if array.ndim == 0:
        raise BadRowError(0, f"expected a value for each step, but found {reprlib.repr(values)}")
    if array.dtype.kind not in "biuf":
        return _from_list(name, array.tolist())
    return _unless_empty(name, array.astype(array.dtype.newbyteorder("="), copy=False))


def tensor_column(column: pa.ChunkedArray, field: pa.Field) -> Any:
    """Gives Ray's and Arrow's tensor columns their shape. Other columns pass through."""
    metadata = field.metadata or {}
    if b"ray.data.arrow_tensor" in metadata.get(b"ARROW:extension:name", b""):
        shape = json.loads(metadata[b"ARROW:extension:metadata"])
    else:
        shape = getattr(column.type, "shape", None)
    if shape is None or None in shape:
        return column
    flat = _storage(column)
    if flat.null_count:
        return flat
    flat = flat.flatten()
    for size in reversed(shape):
        flat = pa.FixedSizeListArray.from_arrays(flat, size)
    return flat


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _storage(values: Any) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        return values.storage
    return values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values


def _unless_empty(name: str, array: Array) -> Columns:
    return {name: array} if 0 not in array.shape[1:] else {}


def _from_arrow(name: str, values: Any) -> Columns:
    array = _storage(values)
    if pa.types.is_struct(array.type):
        fields = [field.name for field in array.type]
        return to_columns(name, dict(zip(fields, array.flatten(), strict=True)))
    rows = len(array)
    shape: list[int] = []
    while True:
        per_row = int(np.prod(shape))
        if array.null_count and not (shape and pa.types.is_floating(array.type)):
            raise BadRowError(pc.index(array.is_null(), True).as_py() // per_row, _MISSING)
        if not is_list(array.type) or not len(array):
            break
        lengths = pc.list_value_length(array).to_numpy()
        if (lengths != lengths[0]).any():
            usual = int(np.sort(lengths)[len(lengths) // 2])
            odd = int(np.argmax(lengths != usual))
            problem = f"expected {usual} values, as in other rows, but found {lengths[odd]}"
            raise BadRowError(odd // per_row, problem)
        shape.append(int(lengths[0]))
        array = _storage(array.flatten())
    kind = array.type
    if pa.types.is_decimal(kind):
        array = array.cast(pa.float64())
    elif pa.types.is_temporal(kind):
        array = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    if pa.types.is_primitive(array.type) or 0 in shape:
        return _unless_empty(name, array.to_numpy(zero_copy_only=False).reshape(rows, *shape))
    if kind in (pa.binary(), pa.large_binary()) and len(shape) <= 1:
        encoded = array.cast(pa.large_binary())
        return {
            name: pa.FixedSizeListArray.from_arrays(encoded, *shape)
            if shape not in ([], [1])
            else encoded
        }
    is_text = kind in (pa.string(), pa.large_string()) and not shape
    if is_text and not (rows and packed.is_packed(array[0].as_py())):
        return {name: array.cast(pa.large_string())}
    return _from_list(name, _storage(values).to_pylist())


def _from_list(name: str, rows: list[Any]) -> Columns:
    first = rows[0] if rows else 0
    if packed.is_packed(first):
        return _from_list(name, [_unpacked(index, row) for index, row in enumerate(rows)])
    if isinstance(first, Mapping | tuple) or _is_mixed_list(first):
        return _from_nested_rows(name, rows)
    innermost = first[0] if isinstance(first, list) and first else first
    try:
        if isinstance(innermost, str | bytes):
            array = pa.array(rows)
            if isinstance(first, str) or isinstance(innermost, bytes):
                return _from_arrow(name, array)
        elif (array := np.array(rows)).dtype.kind in "biuf":
            return _unless_empty(name, array)
    except BadRowError:
        raise
    except (ValueError, TypeError, OverflowError):
        pass
    raise _odd_row(rows)


def _is_mixed_list(row: Any) -> bool:
    """JSON writes a Tuple observation as a list of unlike things."""
    if not isinstance(row, list) or not row or len(row) > 64:
        return False
    kinds = {len(item) if isinstance(item, list | np.ndarray) else -1 for item in row}
    return len(kinds) > 1 or isinstance(row[0], dict)


def _from_nested_rows(name: str, rows: list[Any]) -> Columns:
    def keys(row: Any) -> list[Any] | None:
        if isinstance(row, Mapping):
            return sorted(row, key=str)
        return list(range(len(row))) if isinstance(row, list | tuple) else None

    expected = keys(rows[0]) or []
    for index, row in enumerate(rows):
        if keys(row) != expected:
            raise BadRowError(
                index, f"expected the parts {expected}, but found {reprlib.repr(row)}"
            )
    return to_columns(name, {key: [row[key] for row in rows] for key in expected})


def _unpacked(index: int, row: Any) -> Any:
    try:
        return packed.unpack(row)
    except Exception as error:
        raise BadRowError(index, f"cannot unpack it: {error}") from error


def _odd_row(rows: list[Any]) -> BadRowError:
    def shape(row: Any) -> tuple[int, ...] | str | None:
        try:
            array = np.array(row)
        except ValueError:
            return None
        return (
            array.shape
            if array.dtype.kind in "biuf"
            else "text"
            if array.dtype.kind in "US"
            else None
        )

    shapes = [shape(row) for row in rows]
    usual = max(set(shapes[:100]) - {None} or {()}, key=lambda s: (shapes.count(s), s == shapes[0]))
    odd = next((index for index, found in enumerate(shapes) if found != usual), 0)
    if rows[odd] is None:
        return BadRowError(odd, _MISSING)
    expected = (
        f"numbers of shape {list(usual)}"
        if isinstance(usual, tuple)
        else "numbers with no quotes around them"
    )
    return BadRowError(odd, f"expected {expected}, but found {reprlib.repr(rows[odd])}")


_FLAG_WORDS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}


def to_numbers(column: Column) -> Array:
    """Numbers, also from text such as `1.5` or `TRUE`."""
    if isinstance(column, np.ndarray):
        return column
    numbers = np.empty(len(column))
    for row, text in enumerate(column.to_pylist()):
        try:
            word = text.strip().lower()
            numbers[row] = _FLAG_WORDS[word] if word in _FLAG_WORDS else float(word)
        except (ValueError, AttributeError):
            raise BadRowError(
                row,
                f"expected a number, but found {reprlib.repr(text)} (labels have to be numbered, "
                "and decimals need a point)",
            ) from None
    return numbers


def to_scalars(column: Column) -> Array:
    numbers = to_numbers(column)
    if numbers.size != len(numbers):
        raise BadRowError(0, f"expected one number, but found shape {list(numbers.shape[1:])}")
    return numbers.reshape(len(numbers))


def to_flags(column: Column) -> Array:
    numbers = to_scalars(column)
    if numbers.dtype != bool and (odd := (numbers != 0) & (numbers != 1)).any():
        row = int(odd.argmax())
        raise BadRowError(row, f"expected true, false, 1 or 0, but found {numbers[row]}")
    return numbers.astype(bool, copy=False)


def to_ids(column: Column) -> Array:
    """Integers where the ids are whole numbers, and otherwise text."""
    if not isinstance(column, np.ndarray):
        distinct = column.dictionary_encode()
        names = [
            id_.hex() if isinstance(id_, bytes) else id_ for id_ in distinct.dictionary.to_pylist()
        ]
        return np.array(names, str)[distinct.indices.to_numpy()]
    ids = to_finite(column)
    whole = ids.dtype.kind != "f" or ((ids % 1 == 0) & (np.abs(ids) < 2**63)).all()
    return ids.astype(np.int64 if whole else str, copy=False)


def to_finite(column: Column) -> Array:
    numbers = to_scalars(column)
    if numbers.dtype.kind == "f" and not (finite := np.isfinite(numbers)).all():
        row = int(finite.argmin())
        raise BadRowError(row, f"expected a finite number, but found {numbers[row]}")
    return numbers
