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
        """Empty again, with the same arrays. This overwrites what `build` gave."""
        for column in self._columns.values():
            column.clear()
        self._entries = []
        self.rows = 0
        return self

    def append(self, block: EpisodeArrays) -> None:
        """The block's entries must lie end to end from its first row."""
        self.append_entries(block)
        self.append_rows(block.columns)

    def append_entries(self, block: EpisodeArrays) -> None:
        """For a block whose rows follow, in one piece or several."""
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
            self._columns[name] = _ColumnBuilder(_form_of(column), rows)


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
    """A file with no name, which goes when it is closed."""

    def __init__(self) -> None:
        self.count = 0
        with cache.writing():
            cache.root().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache.root()) as stream:
                self._file = OpenFile(os.dup(stream.fileno()), "A scratch file")

    def append(self, rows: Array) -> None:
        self._form = rows.dtype, rows.shape[1:]
        with cache.writing(), open(self._file.descriptor, "ab", closefd=False) as stream:
            stream.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
        self.count += len(rows)

    def build(self) -> FileArray:
        dtype, shape = self._form
        return FileArray(Holders([self._file]), dtype, (self.count, *shape))


@dataclasses.dataclass
class _ColumnBuilder:
    """Of packed rows, only the cells are copied. Arrow arrays are joined at the end."""

    form: Any
    rows: _RowsInMemory | _RowsOnDisk
    holders: list[pa.Buffer | OpenFile] = dataclasses.field(default_factory=list)
    arrow_parts: list[pa.Array] = dataclasses.field(default_factory=list)

    def clear(self) -> None:
        assert isinstance(self.rows, _RowsInMemory)
        self.rows.count = 0
        self.holders = []
        self.arrow_parts = []

    def append(self, column: Column, name: str) -> None:
        if _form_of(column) != self.form:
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
            return PackedRows(Holders(self.holders), self.rows.build(), *self.form)
        return self.rows.build()


def _form_of(column: Column) -> Any:
    if isinstance(column, PackedRows):
        return column.spec, column.cast
    return (column.dtype, column.shape[1:]) if isinstance(column, np.ndarray) else column.type
