"""Carries any item between our own Ray tasks as one row, which ray.data cannot split."""

import io
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

_LARGE_BYTES = 2**16


class CompactPickler(pickle.Pickler):
    """Pickles only the part of an Arrow array that is in view."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, pa.Array) and value.get_total_buffer_size() > 2 * value.nbytes:
            return pa.concat_arrays([value]).__reduce__()
        return NotImplemented


def pack_item(item: Any) -> pa.Table:
    """Pickles the item into one row. Its first large array, such as its frames, is not copied."""
    large: list[memoryview] = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        size = buffer.raw().nbytes
        # Only a multiple of 8 bytes stays aligned when Ray joins rows.
        if large or size < _LARGE_BYTES or size % 8:
            return True
        large.append(buffer.raw())
        return False

    rest = io.BytesIO()
    CompactPickler(rest, 5, buffer_callback=stays_in_band).dump(item)
    cells = {"rest": _cell(rest.getbuffer()), "large": _cell(large[0] if large else b"")}
    return pa.table(cells)


def unpack_items(table: pa.Table) -> Iterator[Any]:
    for rest, large in zip(_contents(table["rest"]), _contents(table["large"]), strict=True):
        yield pickle.loads(rest, buffers=[large])


def _cell(content: memoryview | bytes) -> pa.Array:
    bounds = pa.py_buffer(np.array([0, len(content)]))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, bounds, pa.py_buffer(content)])


def _contents(column: pa.ChunkedArray) -> Iterator[pa.Buffer | bytes]:
    """Each cell's bytes, as views. Arrow's own scalars would be copies."""
    for chunk in filter(len, column.chunks):
        _, offsets, content = chunk.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset).tolist()
        for start, end in itertools.pairwise(bounds):
            yield content[start:end] if end > start else b""
