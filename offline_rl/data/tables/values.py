"""Turns what parsers give (lists, arrays, Arrow arrays) into flat, rectangular columns."""

import collections
import contextlib
import dataclasses
import datetime
import itertools
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names, images
from offline_rl.core.columns import Column, Columns
from offline_rl.core.errors import BadRowError
from offline_rl.core.specs import Array
from offline_rl.core.video_frames import VideoFrames
from offline_rl.data.tables import packed

_ARROW = (pa.Array, pa.ChunkedArray)
# A list of mixed types or shapes that is longer than this is a damaged array, and not a Tuple.
_LONGEST_TUPLE = 64
# Hugging Face's `Image`.
_IMAGE_FIELDS = {"bytes", "path"}
# In bytes, as a JPEG or PNG file.
_SMALLEST_PICTURE = 64


class MissingValueError(BadRowError):
    """A row has no value."""

    def __init__(self, row: int, problem: str = "expected a value, but it is empty") -> None:
        super().__init__(row, problem)


def to_columns(
    name: str, values: Any, *, keep_missing: bool = False, keep_times: bool = False
) -> Columns:
    """One column for each leaf of `values`. Raises `BadRowError` at the first row that is off.

    Args:
        keep_missing: Makes a missing number NaN and a missing text empty, instead of raising.
        keep_times: Leaves dates and times as Arrow has them, instead of counting their units.
    """
    if isinstance(values, VideoFrames):
        return {name: values}
    return _Flattener(keep_missing, keep_times).flatten(name, values)


def present_rows(values: Any) -> Array | None:
    """Which rows have a value, or None if all do."""
    if isinstance(values, _ARROW):
        return np.asarray(pc.is_valid(values)) if values.null_count else None
    if isinstance(values, list) and any(value is None for value in values):
        return np.array([value is not None for value in values])
    return None


def with_stand_ins(values: Any, kept: Array) -> Any:
    """The values, with the first kept row in the place of each row that is not kept."""
    if isinstance(values, Mapping):
        return {key: with_stand_ins(part, kept) for key, part in values.items()}
    rows = np.where(kept, np.arange(len(kept)), kept.argmax())
    if isinstance(values, list):
        return [values[row] for row in rows]
    return values.take(rows) if isinstance(values, _ARROW) else values[rows]


def dicts_as_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A list for each key, with None for the rows that lack it."""
    keys = dict.fromkeys(itertools.chain.from_iterable(rows))
    return {key: [row.get(key) for row in rows] for key in keys}


def tensor_column(column: Any, field: pa.Field) -> Any:
    """Gives Ray's tensor columns their shape. Other columns pass through."""
    metadata = field.metadata or {}
    # The type is an extension type only where Ray has been imported.
    kind = getattr(column.type, "extension_name", "").encode()
    if b"ray.data.arrow_variable_shaped_tensor" in (kind, metadata.get(b"ARROW:extension:name")):
        return _ragged(_storage(column))
    if b"ray.data.arrow_tensor" in metadata.get(b"ARROW:extension:name", b""):
        shape = json.loads(metadata[b"ARROW:extension:metadata"])
    elif isinstance(column.type, pa.FixedShapeTensorType):
        return column
    else:
        shape = getattr(column.type, "shape", None)
    if shape is None or None in shape:
        return column
    rows = _storage(column)
    return rows if rows.null_count else _nested(rows.flatten(), shape)


def struct_fields(column: Any) -> dict[str, Any]:
    struct = _storage(column)
    pairs = zip(struct.type, struct.flatten(), strict=True)
    return {field.name: tensor_column(part, field) for field, part in pairs}


def is_list(arrow_type: pa.DataType) -> bool:
    return isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(column: Column) -> bool:
    return isinstance(column, pa.LargeStringArray)


@dataclasses.dataclass(frozen=True)
class _Flattener:
    keep_missing: bool
    keep_times: bool

    def flatten(self, name: str, values: Any) -> Columns:
        column_names.check_nesting(name)
        if isinstance(values, Mapping) and set(values) == _IMAGE_FIELDS:
            return self._image(name, values["bytes"])
        if isinstance(values, Mapping | tuple):
            parts = values.items() if isinstance(values, Mapping) else enumerate(values)
            columns: Columns = {}
            for key, part in parts:
                columns |= self.flatten(f"{name}/{key}" if name else str(key), part)
            return columns
        present = present_rows(values) if self.keep_missing else None
        if present is not None:
            return self._with_gaps(name, values, present)
        if isinstance(values, _ARROW):
            return self._from_arrow(name, values)
        if isinstance(values, list):
            return self._from_list(name, values)
        return self._from_numpy(name, values)

    def _image(self, name: str, encoded: Any) -> Columns:
        present = present_rows(encoded)
        if present is not None:
            problem = "expected an image's bytes, but found only its path; embed the images"
            raise BadRowError(int(present.argmin()), problem)
        return self.flatten(name, encoded)

    def _with_gaps(self, name: str, values: Any, present: Array) -> Columns:
        if not present.any():
            return {name: np.full(len(present), np.nan)}
        columns = self.flatten(name, with_stand_ins(values, present))
        return {path: _blanked(column, present) for path, column in columns.items()}

    def _from_numpy(self, name: str, values: Any) -> Columns:
        array = np.asarray(values)
        if array.ndim == 0:
            problem = f"expected a value for each step, but found {reprlib.repr(values)}"
            raise BadRowError(0, problem)
        if array.dtype.kind in "mM" and array.ndim == 1:
            return self.flatten(name, pa.array(array))
        if array.dtype.kind not in "biuf":
            return self.flatten(name, array.tolist())
        if _are_padded_pictures(array):
            return self.flatten(name, [row.tobytes().rstrip(b"\0") for row in array])
        return _unless_empty(name, array.astype(array.dtype.newbyteorder("="), copy=False))

    def _from_arrow(self, name: str, values: Any) -> Columns:
        if isinstance(values.type, pa.FixedShapeTensorType) and not values.null_count:
            return {name: _logical_tensors(values)}
        array = _storage(values)
        if pa.types.is_struct(array.type):
            return self.flatten(name, struct_fields(array))
        if pa.types.is_map(array.type):
            return self._from_list(name, array.to_pylist(maps_as_pydicts="strict"))

        items, shape = self._innermost(array)
        if pa.types.is_decimal(items.type):
            # A direct cast rounds twice, and may give a neighbour of the nearest float.
            items = items.cast(pa.string()).cast(pa.float64())
        elif pa.types.is_temporal(items.type):
            if self.keep_times and not shape:
                return {name: items}
            items = items.view(pa.int32() if items.type.bit_width == 32 else pa.int64())
        if pa.types.is_primitive(items.type) or 0 in shape:
            if items.null_count:
                items = items.cast(pa.float64())
            numbers = items.to_numpy(zero_copy_only=False)
            return _unless_empty(name, numbers.reshape(len(array), *shape))
        if items.type in (pa.binary(), pa.large_binary()) and len(shape) <= 1:
            encoded = items.cast(pa.large_binary())
            return {name: encoded if shape in ([], [1]) else _nested(encoded, shape)}
        is_string = items.type in (pa.string(), pa.large_string(), pa.string_view()) and not shape
        if is_string and not (len(items) and packed.is_packed(items[0].as_py())):
            return {name: items.cast(pa.large_string())}
        return self._from_list(name, array.to_pylist())

    def _innermost(self, array: pa.Array) -> tuple[pa.Array, list[int]]:
        """The items inside all levels of lists, and the length of the lists at each level."""
        shape: list[int] = []
        while True:
            per_row = math.prod(shape)
            # Writers store a NaN in a list as null.
            may_be_null = pa.types.is_floating(array.type) or (
                self.keep_missing and pa.types.is_primitive(array.type)
            )
            if array.null_count and not (shape and may_be_null):
                raise MissingValueError(pc.index(array.is_null(), True).as_py() // per_row)
            if not is_list(array.type) or not len(array):
                return array, shape
            lengths = pc.list_value_length(array).to_numpy()
            if (lengths != lengths[0]).any():
                usual = int(np.sort(lengths)[len(lengths) // 2])
                odd = int(np.argmax(lengths != usual))
                problem = f"expected {usual} values, as in other rows, but found {lengths[odd]}"
                raise BadRowError(odd // per_row, problem)
            shape.append(int(lengths[0]))
            array = _storage(array.flatten())

    def _from_list(self, name: str, rows: list[Any]) -> Columns:
        first = rows[0] if rows else 0
        if packed.is_packed(first):
            return self._from_list(name, [_unpacked(index, row) for index, row in enumerate(rows)])
        if _are_quoted_numbers(first):
            with contextlib.suppress(ValueError, TypeError):
                return {name: np.array(rows, np.float64)}
        if isinstance(first, Mapping | tuple) or _is_tuple_as_list(first):
            return self.flatten(name, self._by_part(rows))
        innermost = first[0] if isinstance(first, list) and first else first
        is_for_arrow = isinstance(innermost, str | bytes | datetime.date | datetime.time)
        try:
            array = pa.array(rows) if is_for_arrow else np.array(rows)
            if self.keep_missing and not is_for_arrow and array.dtype == object:
                array = array.astype(np.float64)
        except (ValueError, TypeError, OverflowError):
            raise _odd_row(rows) from None
        if is_for_arrow and (first is innermost or isinstance(innermost, bytes)):
            return self._from_arrow(name, array)
        if is_for_arrow or array.dtype.kind not in "biuf":
            raise _odd_row(rows)
        return _unless_empty(name, array)

    def _by_part(self, rows: list[Any]) -> dict[Any, list[Any]]:
        """Rows that are dicts or tuples, as a list for each of their parts."""
        if self.keep_missing and all(isinstance(row, Mapping) for row in rows):
            keys = sorted({key for row in rows for key in row}, key=str)
            return {key: [row.get(key) for row in rows] for key in keys}
        expected = _keys(rows[0]) or []
        for index, row in enumerate(rows):
            if _keys(row) != expected:
                problem = f"expected the parts {expected}, but found {reprlib.repr(row)}"
                raise BadRowError(index, problem)
        return {key: [row[key] for row in rows] for key in expected}


def _storage(values: Any) -> pa.Array:
    """One plain array, whatever chunks, dictionary or extension type the values have."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        return values.storage
    return values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values


def _nested(items: pa.Array, shape: list[int]) -> pa.Array:
    for size in reversed(shape):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return items


def _ragged(tensors: pa.StructArray) -> pa.Array:
    """Nested lists, from each row's flat `data` and its `shape`."""
    if tensors.null_count or not len(tensors):
        return tensors
    shapes = tensors.field("shape").flatten().to_numpy().reshape(len(tensors), -1)
    items = tensors.field("data").flatten()
    # Flattened lists have to match their shapes, which also bounds what is allocated here.
    if (shapes < 1).any() or shapes.prod(1, dtype=float).sum() != len(items):
        return tensors
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1))
        items = pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum()], items)
    return items


def _logical_tensors(values: Any) -> Array:
    """Arrow stores tensors in their physical order, and says how the axes were permuted."""
    stored = _storage(values).flatten().to_numpy(zero_copy_only=False)
    stored = stored.reshape(len(values), *values.type.shape)
    axes = values.type.permutation or range(len(values.type.shape))
    return np.ascontiguousarray(stored.transpose(0, *(axis + 1 for axis in axes)))


def _are_padded_pictures(array: Array) -> bool:
    """ALOHA stores each JPEG file as a row of bytes, with zeros up to the longest."""
    if array.dtype != np.uint8 or array.ndim != 2 or array.shape[1] < _SMALLEST_PICTURE:
        return False
    starts = array[:, :3]
    return bool(len(array)) and any(
        (starts == list(magic[:3])).all() for magic in (images.JPEG, images.PNG)
    )


def _unless_empty(name: str, array: Array) -> Columns:
    return {name: array} if 0 not in array.shape[1:] else {}


def _blanked(column: Column, present: Array) -> Column:
    if isinstance(column, np.ndarray):
        numbers = column.astype(column.dtype if column.dtype.kind == "f" else np.float64)
        numbers[~present] = np.nan
        return numbers
    if is_text(column):
        return pc.if_else(present, column, pa.scalar("", column.type))
    if pa.types.is_temporal(column.type):
        return pc.if_else(present, column, None)
    raise MissingValueError(int(present.argmin()))


def _are_quoted_numbers(row: Any) -> bool:
    """Whether the row is a list of strings, which may be numbers such as `["1.5", "2"]`."""
    return isinstance(row, list) and bool(row) and all(isinstance(item, str) for item in row)


def _is_tuple_as_list(row: Any) -> bool:
    """Whether this is a Tuple as JSON writes it: a list of dicts, texts or mixed shapes."""
    if not isinstance(row, list) or not 0 < len(row) <= _LONGEST_TUPLE:
        return False
    if isinstance(row[0], dict) or any(isinstance(item, str) for item in row):
        return True
    lengths = {len(item) if isinstance(item, list | np.ndarray) else None for item in row}
    return len(lengths) > 1


def _keys(row: Any) -> list[Any] | None:
    if isinstance(row, Mapping):
        return sorted(row, key=str)
    return list(range(len(row))) if isinstance(row, list | tuple) else None


def _unpacked(index: int, row: Any) -> Any:
    try:
        return packed.unpack(row)
    except Exception as error:
        raise BadRowError(index, f"cannot unpack it: {error}") from error


def _odd_row(rows: list[Any]) -> BadRowError:
    """The error for the first row that is unlike most others."""
    shapes = [_shape(row) for row in rows]
    counts = collections.Counter(shape for shape in shapes if shape is not None)
    usual = counts.most_common(1)[0][0] if counts else ()
    odd = next((index for index, shape in enumerate(shapes) if shape != usual), 0)
    if rows[odd] is None or (isinstance(rows[odd], list) and None in rows[odd]):
        return MissingValueError(odd)
    expected = "text" if usual == "text" else f"numbers of shape {list(usual)}"
    return BadRowError(odd, f"expected {expected}, but found {reprlib.repr(rows[odd])}")


def _shape(row: Any) -> tuple[int, ...] | str | None:
    """A row's shape if it holds numbers, `text` if it is text, and otherwise None."""
    if isinstance(row, str):
        return "text"
    try:
        array = np.array(row)
    except ValueError:
        return None
    return array.shape if array.dtype.kind in "biuf" else None
