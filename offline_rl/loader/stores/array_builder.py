"""`ArrayBuilder`: joins blocks of episodes without holding them twice."""

import dataclasses
import os
import tempfile
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import columns as cols
from offline_rl.core.columns import Column, Columns
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import DataError
from offline_rl.core.packed_rows import FileArray, Holders, OpenFile, PackedRows
from offline_rl.core.specs import Array
from offline_rl.data.prepared import cache


class ArrayBuilder:
    """Copies blocks end to end: into arrays that are allocated once, or into scratch files."""

    def __init__(self, capacity_rows: int, on_disk: bool = False) -> None:
        self._capacity_rows = capacity_rows
        self._on_disk = on_disk
        self._columns: dict[str, _ColumnBuilder] = {}
        self._entries: list[Array] = []
        self.rows = 0

    def cleared(self) -> "ArrayBuilder":
        """Empties the builder but keeps its arrays, so appending overwrites what `build` gave."""
        for column in self._columns.values():
            column.clear()
        self._entries = []
        self.rows = 0
        return self

    def append(self, block: EpisodeArrays) -> None:
        """Adds a block, whose entries must lie end to end from its first row."""
        self.append_entries(block)
        self.append_rows(block.columns)

    def append_entries(self, block: EpisodeArrays) -> None:
        """Adds only a block's entries. Its rows must follow, in one or more `append_rows`."""
        self._history = block.history
        self._ordered = block.ordered
        entries = block.entries.copy()
        entries["start"] += self.rows
        self._entries.append(entries)
        self.rows += block.rows

    def append_rows(self, columns: Columns) -> None:
        if not self._columns:
            self._start(columns)
        for name, column in self._columns.items():
            column.append(columns[name], name)

    def build(self) -> EpisodeArrays:
        columns = {name: column.build() for name, column in self._columns.items()}
        return EpisodeArrays(columns, np.concatenate(self._entries), self._history, self._ordered)

    def _start(self, columns: Columns) -> None:
        for name, column in columns.items():
            rows = _RowsOnDisk() if self._on_disk else _RowsInMemory(self._capacity_rows)
            self._columns[name] = _ColumnBuilder(_row_type_of(column), rows)


class _RowsInMemory:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._array: Array = np.empty(0)
        self.count = 0

    def append(self, rows: Array) -> None:
        stop = self.count + len(rows)
        if stop > len(self._array):
            # Pages take memory only once they are written, so the capacity is reserved whole.
            size = self._capacity if stop <= self._capacity else 2 * stop
            larger = np.empty((size, *rows.shape[1:]), rows.dtype)
            if self.count:
                larger[: self.count] = self._array[: self.count]
            self._array = larger
        self._array[self.count : stop] = rows
        self.count = stop

    def build(self) -> Array:
        return self._array[: self.count]


class _RowsOnDisk:
    """Rows in an unnamed scratch file, which is deleted when it is closed."""

    def __init__(self) -> None:
        self.count = 0
        with cache.writing():
            cache.root().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache.root()) as stream:
                self._file = OpenFile(os.dup(stream.fileno()), "A scratch file")

    def append(self, rows: Array) -> None:
        self._dtype = rows.dtype
        self._row_shape = rows.shape[1:]
        with cache.writing(), open(self._file.descriptor, "ab", closefd=False) as stream:
            stream.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
        self.count += len(rows)

    def build(self) -> FileArray:
        return FileArray(Holders([self._file]), self._dtype, (self.count, *self._row_shape))


@dataclasses.dataclass
class _ColumnBuilder:
    """Builds one column. For `PackedRows` it copies only the index, not the rows' bytes."""

    row_type: Any
    rows: _RowsInMemory | _RowsOnDisk
    holders: list[pa.Buffer | OpenFile] = dataclasses.field(default_factory=list)
    arrow_parts: list[pa.Array] = dataclasses.field(default_factory=list)

    def clear(self) -> None:
        assert isinstance(self.rows, _RowsInMemory)
        self.rows.count = 0
        self.holders = []
        self.arrow_parts = []

    def append(self, column: Column, name: str) -> None:
        if _row_type_of(column) != self.row_type:
            raise DataError(f"The shards do not all store '{name}' alike. Prepare the data again.")
        if isinstance(column, PackedRows):
            self.rows.append(column.cells_after(self.holders))
        elif isinstance(column, np.ndarray):
            self.rows.append(column)
        else:
            # A copy, so that the shard that it is a view of is let go.
            self.arrow_parts.append(column.take(np.arange(len(column))))

    def build(self) -> Column:
        if self.arrow_parts:
            return cols.concat(self.arrow_parts)
        if self.holders:
            return PackedRows(Holders(self.holders), self.rows.build(), *self.row_type)
        return self.rows.build()


def _row_type_of(column: Column) -> Any:
    """How a column stores its rows, which must be the same in every block."""
    if isinstance(column, PackedRows):
        return column.spec, column.cast
    return (column.dtype, column.shape[1:]) if isinstance(column, np.ndarray) else column.type
