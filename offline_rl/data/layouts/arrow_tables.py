"""Arrow tables, from Parquet, ray.data or a user's format, in whichever layout they have."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.data.blocks import Block
from offline_rl.data.layouts import native, rllib_episodes
from offline_rl.data.options import ReadOptions
from offline_rl.data.tables import records, roles, steps, values


class Layout(enum.Enum):
    """What a table's row is."""

    # An episode, as we write it.
    NATIVE = enum.auto()
    # An episode or a chunk of one, as msgpack.
    RLLIB_EPISODES = enum.auto()
    # A SampleBatch or a MultiAgentBatch.
    RLLIB_BATCHES = enum.auto()
    # One of RL Unplugged's transitions, with its stack of frames.
    TRANSITIONS = enum.auto()
    # A step, or lists of several.
    STEPS = enum.auto()

    @property
    def has_whole_episodes(self) -> bool:
        return self in (Layout.NATIVE, Layout.TRANSITIONS)


def layout_of(schema: pa.Schema, place: str, options: ReadOptions) -> Layout:
    if options.to_steps is not None:
        return Layout.STEPS
    if native.is_native(schema):
        return Layout.NATIVE
    if schema.names == ["item"] and schema.types[0] in (pa.binary(), pa.large_binary()):
        return Layout.RLLIB_EPISODES
    if schema.names == ["value"] or "policy_batches" in schema.names:
        return Layout.RLLIB_BATCHES
    sources = roles.resolve(schema.names, options.columns, place)
    if steps.is_transition_table(sources) and "binary" in str(schema.field("o_t").type):
        return Layout.TRANSITIONS
    return Layout.STEPS


def needed_columns(
    schema: pa.Schema, layout: Layout, place: str, options: ReadOptions
) -> list[str] | None:
    """The table's columns that a pass has to read. None is all."""
    if options.wanted is None or options.to_steps is not None:
        return None
    if layout in (Layout.RLLIB_EPISODES, Layout.RLLIB_BATCHES):
        return None
    if layout is Layout.NATIVE:
        return [name for name in schema.names if name.startswith("@") or options.wants(name)]
    sources = roles.resolve(schema.names, options.columns, place)
    # Besides what the pass wants, these decide where episodes end and what a row is.
    structural = {*roles.USUAL_NAMES, "type", "info", "infos"}
    if layout is Layout.TRANSITIONS:
        structural.remove("next_obs")
    needed = [
        name for name in sources if column_names.root(name) in structural or options.wants(name)
    ]
    return list(dict.fromkeys(roles.used(sources, needed)))


def read_table(
    table: pa.Table, label: str, first_row: int, options: ReadOptions
) -> Iterator[Block]:
    """`label` says what the rows are counted as, such as `a.parquet, row`."""
    if not table.num_rows:
        return
    rows = np.arange(first_row, first_row + table.num_rows)
    layout = layout_of(table.schema, label.rpartition(", ")[0], options)
    if options.to_steps is not None:
        yield from records.read_through_hook(table, label, rows, options)
    elif layout is Layout.NATIVE:
        yield native.from_table(table, label, rows)
    elif layout is Layout.RLLIB_EPISODES:
        yield from rllib_episodes.read(table["item"].to_pylist(), label, rows, options)
    elif layout is Layout.RLLIB_BATCHES or _rows_hold_several_steps(table, options):
        yield from records.read_records(zip(rows, table.to_pylist(), strict=True), label, options)
    else:
        pairs = zip(table.columns, table.schema, strict=True)
        columns = {field.name: values.tensor_column(column, field) for column, field in pairs}
        yield from steps.to_steps(columns, label, rows, options)


def as_table(table: Any) -> pa.Table:
    """From a dict of columns, or from a pandas, Polars or Arrow table."""
    if isinstance(table, Mapping):
        return pa.table({str(name): _as_arrow(column) for name, column in table.items()})
    return pa.table(table)


def _as_arrow(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, Mapping):
        parts = [_as_arrow(part) for part in column.values()]
        return pa.StructArray.from_arrays(parts, list(map(str, column)))
    if isinstance(column, list) and not any(isinstance(row, np.ndarray) for row in column[:1]):
        return pa.array(column)
    return native.to_arrow(np.asarray(column))


def _rows_hold_several_steps(table: pa.Table, options: ReadOptions) -> bool:
    first = table.slice(0, 1).to_pylist()[0]
    return records.kind_of(first, records.roles_by_name(options)) != "step"
