"""Arrow tables, from Parquet, ray.data or a user's format, in whichever layout they have."""

import contextlib
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core.errors import DataError
from offline_rl.data.blocks import Block
from offline_rl.data.formats.arrow import native, rllib_episodes
from offline_rl.data.options import ReadOptions
from offline_rl.data.tables import hints, parts, records, roles, steps, values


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
    # An episode whose steps are a list of structs.
    NESTED = enum.auto()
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
    names = _column_names(schema, options)
    is_flat = roles.holds_steps(names, options)
    if not is_flat and any(_has_steps(each, options) for each in schema.types):
        return Layout.NESTED
    sources = roles.resolve(names, options, place)
    if steps.is_transition_table(sources) and "binary" in str(schema.field("o_t").type):
        return Layout.TRANSITIONS
    return Layout.STEPS


def unread_columns(
    schema: pa.Schema, layout: Layout, place: str, options: ReadOptions
) -> dict[str, str]:
    """The table's columns that a pass can leave on the disk, each with our name for it."""
    if layout is Layout.NATIVE:
        return {n: n for n in schema.names if not (n.startswith("@") or options.wants(n))}
    has_flat_steps = layout in (Layout.STEPS, Layout.TRANSITIONS) and options.to_steps is None
    if not has_flat_steps or (options.acting and options.acting.gives_keys):
        return {}
    sources = roles.resolve(_column_names(schema, options), options, place)
    needed = [ours for ours in sources if hints.is_needed(ours, options)]
    if layout is Layout.TRANSITIONS and not options.wants("next_obs"):
        needed = [ours for ours in needed if ours != "next_obs"]
    # A part of a map is named after it.
    used = {*roles.used(sources, needed)}
    used |= {name.partition(".")[0] for name in used if name not in schema.names}
    unread = {
        name: ours
        for ours in sources
        for name in roles.names_of(sources[ours])
        if name in schema.names and name not in used
    }
    if options.is_indexing:
        # The first pass still reads integers, booleans and times. They are small, may mark or order
        # episodes, and change their type where values are missing.
        return {name: unread[name] for name in unread if not _is_whole(schema.field(name).type)}
    return unread


def _is_whole(kind: pa.DataType) -> bool:
    return bool(pa.types.is_primitive(kind) and not pa.types.is_floating(kind))


def joined(batches: Iterator[pa.RecordBatch], rows: int, nbytes: int) -> Iterator[pa.Table]:
    """Joins the batches into tables, each of which ends once it has `rows` or `nbytes`."""
    pending = []
    pending_rows = pending_bytes = 0
    for batch in batches:
        batch.validate(full=True)
        pending.append(batch)
        pending_rows += batch.num_rows
        pending_bytes += batch.get_total_buffer_size()
        if pending_rows >= rows or pending_bytes >= nbytes:
            yield pa.Table.from_batches(pending).combine_chunks()
            pending = []
            pending_rows = pending_bytes = 0
    if pending:
        yield pa.Table.from_batches(pending).combine_chunks()


def read_in_blocks(
    table: pa.Table, label: str, first_row: int, options: ReadOptions
) -> Iterator[Block]:
    """Reads a table about `block_bytes` at a time. Messages count its rows from `first_row`."""
    rows = max(1, options.block_bytes * table.num_rows // max(1, table.nbytes))
    for start in range(0, table.num_rows, rows):
        part = table.slice(start, rows)
        yield from read_table(part, label, first_row + start, options)


def read_table(
    table: pa.Table, label: str, first_row: int, options: ReadOptions
) -> Iterator[Block]:
    """Reads a table of any layout. In messages, `label` precedes a row number: `a.parquet, row`."""
    if not table.num_rows:
        return
    rows = np.arange(first_row, first_row + table.num_rows)
    layout = layout_of(table.schema, label.rpartition(", ")[0], options)
    if layout is Layout.STEPS and options.to_steps is None:
        table = _with_tensors_shaped(table)
    if options.to_steps is not None:
        yield from records.read_through_hook(table, label, rows, options)
    elif layout is Layout.NATIVE:
        yield native.from_table(table, label, rows)
    elif layout is Layout.RLLIB_EPISODES:
        yield from rllib_episodes.read(table["item"].to_pylist(), label, rows, options)
    elif _rows_hold_several_steps(table, layout, options):
        yield from records.read_records(zip(rows, table.to_pylist(), strict=True), label, options)
    else:
        yield from read_steps(table, label, first_row, options)


def read_steps(
    table: pa.Table, label: str, first_row: int, options: ReadOptions
) -> Iterator[Block]:
    """Reads a table that is known to have one row a step."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    rows = np.arange(first_row, first_row + table.num_rows)
    return steps.to_steps(columns, label, rows, options)


def _with_tensors_shaped(table: pa.Table) -> pa.Table:
    pairs = zip(table.columns, table.schema, strict=True)
    return pa.table({field.name: values.tensor_column(column, field) for column, field in pairs})


def as_table(table: Any) -> pa.Table:
    """An Arrow table from a dict of columns, or from a pandas, Polars or Arrow table."""
    if isinstance(table, Mapping):
        return pa.table({str(name): _as_arrow(column) for name, column in table.items()})
    if hasattr(table, "iloc"):
        return _from_pandas(table)
    return _without_views(pa.table(table))


def _without_views(table: pa.Table) -> pa.Table:
    """Polars gives text and bytes as views, which many of Arrow's functions do not take."""
    fields = [field.with_type(_plain_type(field.type)) for field in table.schema]
    schema = pa.schema(fields, table.schema.metadata)
    return table if schema == table.schema else table.cast(schema)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if "_view" not in str(kind):
        return kind
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _plain_type(kind.value_type), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain_type(field.type)) for field in kind])
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain_type(kind.value_type), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_plain_type(kind.value_type))
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(
        kind, kind
    )


def _from_pandas(frame: Any) -> pa.Table:
    """Converts a DataFrame. A named index becomes a column, and so does an index of dates."""
    if frame.index.name is None and frame.index.dtype.kind == "M" and "time" not in frame:
        frame = frame.rename_axis("time")
    if frame.columns.nlevels > 1:
        dotted = [".".join(filter(None, map(str, levels))) for levels in frame]
        frame = frame.set_axis(dotted, axis=1)
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named:
        frame = frame.reset_index(named)
    if not frame.columns.is_unique:
        raise DataError("Two of the table's columns have one name. Rename one.")
    columns = {}
    for name, series in frame.items():
        try:
            columns[str(name)] = pa.array(series)
        except pa.ArrowException:
            columns[str(name)] = _from_objects(series.tolist())
    return pa.table(columns)


def _from_objects(cells: list[Any]) -> pa.Array:
    """Stacks cells that Arrow has no type for, such as tensors. Failing that, they become text."""
    with contextlib.suppress(ValueError, TypeError):
        if (stacked := np.array(cells)).dtype.kind in "biuf":
            return native.to_arrow(stacked)
    return pa.array([None if cell is None or cell is np.nan else str(cell) for cell in cells])


def _as_arrow(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, Mapping):
        parts = [_as_arrow(part) for part in column.values()]
        return pa.StructArray.from_arrays(parts, list(map(str, column)))
    if isinstance(column, list) and not any(isinstance(row, np.ndarray) for row in column[:1]):
        return pa.array(column)
    return native.to_arrow(np.asarray(column))


def _column_names(schema: pa.Schema, options: ReadOptions) -> list[str]:
    """The names of the columns, and of their nested parts that can have a role."""
    empty = {field.name: pa.nulls(0, field.type) for field in schema}
    names = list(parts.with_named_parts(empty, options))
    # A map's keys are not in the schema, so the ones that the user named are taken on trust.
    maps = tuple(f"{field.name}." for field in schema if pa.types.is_map(field.type))
    return names + [name for name in roles.chosen_names(options) if name.startswith(maps)]


def _has_steps(arrow_type: pa.DataType, options: ReadOptions) -> bool:
    if values.is_list(arrow_type):
        return _has_steps(arrow_type.value_type, options)
    if not pa.types.is_struct(arrow_type):
        return False
    if roles.holds_steps(_column_names(pa.schema(arrow_type), options), options):
        return True
    return any(_has_steps(field.type, options) for field in arrow_type)


def _rows_hold_several_steps(table: pa.Table, layout: Layout, options: ReadOptions) -> bool:
    if layout in (Layout.RLLIB_BATCHES, Layout.NESTED):
        return True
    nested = [name for name in table.column_names if pa.types.is_nested(table[name].type)]
    # The other columns count only by their names, and may hold times that Python has no type for.
    first = dict.fromkeys(table.column_names, 0)
    if nested:
        first |= table.select(nested).slice(0, 1).to_pylist()[0]
    return records.Classifier(options)(first) is not records.Content.STEP
