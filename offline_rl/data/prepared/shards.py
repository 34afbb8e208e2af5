"""A prepared shard: a block of `Episodes` as an Arrow IPC file, with one row an episode."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import columns as cols
from offline_rl.core import images, limits
from offline_rl.core.columns import Column
from offline_rl.core.episodes import PER_EPISODE, Episodes
from offline_rl.core.packed_rows import Holders, OpenFile, PackedRows
from offline_rl.core.specs import Array, Spec

# A row this wide takes less memory as a reference into its file.
WIDE_ROW_BYTES = 64
_METADATA = b"offline_rl"
# Keeps the fields of `PER_EPISODE` apart from the columns, whose names are the user's.
_OWN_PREFIX = "@@"


def to_pieces(block: Episodes) -> Iterator[Any]:
    """The shard's bytes, in buffers. Compressed frames come a few at a time."""
    fields = {_OWN_PREFIX + name: _stored(getattr(block, name)) for name in PER_EPISODE}
    packed_at = {}
    for name, column in block.columns.items():
        values, description = _stored(column)
        if isinstance(column, PackedRows):
            packed_at[values.buffers()[2].address] = column
        fields[name] = pa.LargeListArray.from_arrays(block.offsets_for(name), values), description
    header = {
        "history": block.history,
        "ordered": bool(block.ordered),
        "baked": dict(block.baked),
        "columns": {name: description for name, (_, description) in fields.items()},
    }
    arrays = {name: values for name, (values, _) in fields.items()}
    batch = pa.record_batch(arrays, metadata={_METADATA: json.dumps(header)})
    sink = _Pieces()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    for piece in sink:
        column = packed_at.get(getattr(piece, "address", None))
        yield from [piece] if column is None else column.stored_bytes()


class _Pieces(list[Any]):
    """A file that keeps the buffers which Arrow writes to it, without looking into them."""

    closed = False
    write = list.append


def _stored(column: Column) -> tuple[pa.Array, dict[str, Any]]:
    """A column as Arrow values, and the description that `_restored` needs to get it back."""
    if isinstance(column, PackedRows):
        # Arrow wants a column whole, and an episode's frames may not fit in memory. So it gets a
        # stand-in, which takes no memory since nothing touches it, and `to_pieces` replaces that.
        bounds = cols.offsets_of(column.cells["size"])
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(np.empty(bounds[-1], np.uint8))]
        values = pa.Array.from_buffers(pa.large_binary(), len(column), buffers)
        return values, {"as": "lz4", **_description(column.spec.shape, "uint8")}
    if not isinstance(column, np.ndarray):
        return column, {"as": "arrow"}
    rows = np.ascontiguousarray(column)
    content = pa.py_buffer(rows.reshape(-1).view(np.uint8))
    values = pa.Array.from_buffers(pa.binary(rows[:1].nbytes), len(rows), [None, content])
    return values, {"as": "array", **_description(rows.shape[1:], rows.dtype.str)}


def _description(shape: tuple[int, ...], dtype: str) -> dict[str, Any]:
    return {"shape": list(shape), "dtype": dtype}


def from_bytes(content: pa.Buffer, file: OpenFile | None = None, is_own: bool = False) -> Episodes:
    """The shard's episodes, with columns that are views of `content`.

    Given `file`, which holds the same bytes, wide columns refer to that instead. Raises
    `ValueError` for a malformed shard, which a matching checksum does not rule out. Arrow's full
    validation is skipped if the shard `is_own`, meaning that it is in this user's cache.
    """
    reader = pa.ipc.open_file(content)
    header = json.loads(reader.schema.metadata[_METADATA])
    batch = reader.get_batch(0)
    batch.validate(full=not is_own)
    descriptions = dict(header["columns"])
    per_episode = {}
    for name in PER_EPISODE:
        own_name = _OWN_PREFIX + name
        per_episode[name] = _numbers(batch[own_name], descriptions.pop(own_name)).copy()
    baked = {name: tuple(stages) for name, stages in header["baked"].items()}
    block = Episodes(
        {}, **per_episode, history=int(header["history"]), ordered=header["ordered"], baked=baked
    )
    for name, description in descriptions.items():
        if not np.array_equal(batch[name].offsets, block.offsets_for(name)):
            raise ValueError(f"the rows of '{name}' are not those of its episodes")
        values = batch[name].values[: batch[name].offsets[-1].as_py()]
        column = _restored(values, description)
        block.columns[name] = column if file is None else _in_file(column, values, content, file)
    return block


def _restored(values: pa.Array, description: dict[str, Any]) -> Column:
    if description["as"] == "arrow" and isinstance(values, pa.DictionaryArray):
        # A copy, since any row that is taken from it would keep the whole shard in memory.
        dictionary = values.dictionary.take(np.arange(len(values.dictionary)))
        return pa.DictionaryArray.from_arrays(values.indices, dictionary)
    if description["as"] == "arrow":
        return values
    if description["as"] == "array":
        return _numbers(values, description)
    spec = Spec(tuple(map(int, description["shape"])), "uint8")
    if not PackedRows.suits(spec) or spec.nbytes > limits.DECOMPRESSED_BYTES:
        raise ValueError(f"rows of {spec} are never compressed")
    return PackedRows.within(values.buffers()[2], _bounds(values), spec)


def _numbers(values: pa.Array, description: dict[str, Any]) -> Array:
    dtype = np.dtype(description["dtype"])
    if dtype.kind not in "biufU":
        raise ValueError(f"'{dtype}' is no type of a column")
    content = np.frombuffer(values.buffers()[1] or b"", np.uint8)
    rows = content[: len(values) * values.type.byte_width].view(dtype)
    return rows.reshape(len(values), *description["shape"])


def _bounds(values: pa.Array) -> Array:
    if not pa.types.is_large_binary(values.type) or values.offset:
        raise ValueError("expected a column of bytes")
    return np.frombuffer(values.buffers()[1], np.int64, len(values) + 1)


def _in_file(column: Column, values: pa.Array, content: pa.Buffer, file: OpenFile) -> Column:
    """A wide column as references into the file. A narrow one stays as it is."""
    if isinstance(column, np.ndarray):
        row_bytes = column[:1].nbytes
        if row_bytes < WIDE_ROW_BYTES or column.dtype.kind == "U":
            return column
        bounds = np.arange(len(column) + 1) * row_bytes
    elif pa.types.is_large_binary(images.frames(values).type):
        bounds = _bounds(images.frames(values))
    else:
        return column
    start = images.frames(values).buffers()[-1].address - content.address
    if not 0 <= start <= content.size - bounds[-1]:
        raise ValueError("a column does not lie in the file as it is")
    rows = PackedRows.within(file, start + bounds, cols.spec_of(column))
    cells = rows.cells.reshape(len(column), *images.frames_per_row(values))
    return PackedRows(Holders([file]), cells, rows.spec)
