"""Operations on columns: NumPy arrays for numbers, Arrow arrays for bytes and text."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names, images
from offline_rl.core.packed_rows import PackedRows
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array, Spec
from offline_rl.core.video_frames import VideoFrames

# An `Array`, a `pa.Array`, `PackedRows` or `VideoFrames`. Which one follows from the data, so types
# cannot tell.
Column = Any
Columns = dict[str, Column]
_FLOAT32_MAX = np.finfo(np.float32).max
_UNPACK_SLICE_BYTES = 2**22


def take(column: Column, rows: Array | slice) -> Column:
    if isinstance(rows, slice):
        return column[rows]
    return column.take(rows, axis=0) if isinstance(column, np.ndarray) else column.take(rows)


def take_all(columns: Mapping[str, Column], rows: Array | slice) -> Columns:
    return {name: take(column, rows) for name, column in columns.items()}


def concat(parts: Sequence[Column]) -> Column:
    if len(parts) == 1:
        return parts[0]
    if len({isinstance(part, VideoFrames) for part in parts}) > 1:
        parts = list(map(unpacked, parts))
    if isinstance(parts[0], PackedRows | VideoFrames):
        return parts[0].concat(parts)
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pa.concat_arrays(parts)


def unpacked(column: Column) -> Column:
    return column.unpack() if isinstance(column, PackedRows | VideoFrames) else column


def in_slices(column: Column, size: int | None = None) -> Iterator[Column]:
    """The column unpacked, `size` rows at a time. By default that is a few megabytes."""
    size = size or max(1, _UNPACK_SLICE_BYTES // spec_of(column).nbytes)
    if isinstance(column, VideoFrames):
        return column.in_slices(size)
    return (unpacked(column[start : start + size]) for start in range(0, len(column), size))


def concat_all(blocks: Sequence[Mapping[str, Column]]) -> Columns:
    """Joins the columns that every block has."""
    shared = [name for name in blocks[0] if all(name in block for block in blocks)]
    return {name: concat([block[name] for block in blocks]) for name in shared}


def nbytes(columns: Mapping[str, Column]) -> int:
    return sum(column.nbytes for column in columns.values())


def origin_of(columns: Mapping[str, Column], row: int) -> str:
    """The file and the line or record that a row was read from."""
    return f"{columns[column_names.FILE][row].as_py()} {columns[column_names.ROW][row]}"


def offsets_of(lengths: Array) -> Array:
    """Where each of these lengths starts when laid end to end, followed by their total."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: Array, lengths: Array) -> Array:
    """`arange(start, start + length)` for each pair, end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def spec_of(column: Column) -> Spec:
    if isinstance(column, np.ndarray):
        return Spec(column.shape[1:], column.dtype.name)
    if isinstance(column, VideoFrames):
        return column.spec
    if isinstance(column, PackedRows):
        return dataclasses.replace(column.spec, dtype=column.cast or column.spec.dtype)
    if not pa.types.is_large_binary(images.frames(column).type):
        return Spec(images.frames_per_row(column), "uint8", "text")
    if images.is_image_column(column):
        return images.image_spec(column)
    return Spec((), "uint8", "bytes")


def comparable(column: Array) -> Array:
    """Rows as flat integers that are equal where the values are, to float32 precision."""
    flat = column.reshape(len(column), int(np.prod(column.shape[1:])))
    if flat.dtype == np.uint8 and flat.shape[1] > 64:
        return flat
    with np.errstate(over="ignore", invalid="ignore"):
        # Adding zero turns -0.0 into 0.0.
        return (flat.astype(np.float32) + np.float32(0)).view(np.uint32)


def fingerprint(column: Column) -> Array:
    """A uint64 hash of each row, `[N]`."""
    if isinstance(column, PackedRows | VideoFrames):
        return np.concatenate([np.empty(0, np.uint64), *map(fingerprint, in_slices(column))])
    if isinstance(column, np.ndarray) and column.dtype.kind != "U":
        values = comparable(column)
        weights = _hash_weights(values.shape[1])
        return mix(np.einsum("ij,j->i", values, weights, dtype=np.uint64))
    distinct = images.frames(pa.array(column)).dictionary_encode()
    texts = distinct.dictionary.cast(pa.large_binary()).to_pylist()
    sums = np.array([zlib.crc32(text) << 32 | zlib.crc32(text[::-1]) for text in texts], np.uint64)
    # NumPy cannot infer an axis of an empty array.
    frames_per_row = -1 if len(column) else 1
    per_frame = sums[distinct.indices.to_numpy()].reshape(len(column), frames_per_row)
    return mix(*per_frame.T)[: len(column)]


@functools.lru_cache(maxsize=8)
def _hash_weights(count: int) -> Array:
    return np.asarray(mix(np.arange(count)) | np.uint64(1))


def not_finite(column: Array) -> Array:
    """Which rows hold a NaN, an infinity, or a number too large for float32."""
    if column.dtype.kind != "f" or np.abs(column).max(initial=0) <= _FLOAT32_MAX:
        return np.zeros(len(column), bool)
    return np.asarray(~(np.abs(column) <= _FLOAT32_MAX).reshape(len(column), -1).all(axis=1))
