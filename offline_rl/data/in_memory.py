"""Tables and arrays that are already in memory, as slices."""

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import columns as cols
from offline_rl.core.errors import DataError, UserError
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats.arrow import arrow_tables
from offline_rl.data.options import ReadOptions
from offline_rl.data.tables import axes, parts, roles, steps

_TABLE = "the table"


def is_table(value: Any) -> bool:
    """Whether this is a pandas, Polars or Arrow table."""
    return hasattr(value, "iloc") or hasattr(value, "__arrow_c_stream__")


def table_slice(frame: Any, options: ReadOptions) -> FileSlice:
    try:
        table = arrow_tables.as_table(frame)
    except (pa.ArrowException, AttributeError, TypeError) as error:
        raise UserError(f"Cannot read this {type(frame).__name__} as a table: {error}.") from error
    has_numbered_rows = hasattr(frame, "iloc") and frame.index.dtype.kind == "i"
    if has_numbered_rows and frame.index.name is None and options.to_steps is None:
        # It still shows the order that the rows had before they were shuffled.
        table = table.append_column(roles.INDEX, pa.array(frame.index.to_numpy()))
    layout = arrow_tables.layout_of(table.schema, _TABLE, options)
    # Rows are counted from 0, as the table's own library counts them.
    read = functools.partial(arrow_tables.read_in_blocks, table, f"{_TABLE}, row", 0)
    return FileSlice(_TABLE, "table", table.nbytes, read, layout.has_whole_episodes)


def named_columns(table: pa.Table, options: ReadOptions) -> Mapping[str, Any]:
    """The table's columns by name, with nested ones opened as reading opens them."""
    return parts.with_named_parts(
        dict(zip(table.column_names, table.columns, strict=True)), options
    )


def arrays_slice(arrays: Mapping[str, Any], options: ReadOptions) -> FileSlice:
    table = {name: _as_rows(rows) for name, rows in arrays.items()}
    size = cols.nbytes({name: rows for name, rows in table.items() if not isinstance(rows, list)})
    if shape := axes.leading_shape(table, roles.resolve(table, options, "arrays"), options):
        read = functools.partial(axes.read, table, operator.getitem, shape, "arrays")
        return FileSlice("arrays", "arrays", size, read)
    lengths = {name: _length(rows) for name, rows in table.items()}
    if len(set(lengths.values())) != 1:
        raise DataError(
            f"Every array needs one row a step, but their lengths are {lengths}. "
            "Give final observations as next_obs."
        )
    return FileSlice("arrays", "arrays", size, functools.partial(_read_arrays, table, size))


def _as_rows(rows: Any) -> Any:
    if np.ma.is_masked(rows):
        return rows.astype(np.float64).filled(np.nan)
    return rows if isinstance(rows, list) else np.asarray(rows)


def _length(rows: Any) -> int:
    return len(rows) if isinstance(rows, list) or rows.ndim else 0


def _read_arrays(table: dict[str, Any], size: int, options: ReadOptions) -> Iterator[Block]:
    count = len(next(iter(table.values())))
    block_rows = max(1, options.block_bytes * count // max(1, size))
    for start in range(0, count, block_rows):
        stop = min(count, start + block_rows)
        part = steps.sliced(table, slice(start, stop))
        yield from steps.to_steps(part, "arrays, index", np.arange(start, stop), options)
