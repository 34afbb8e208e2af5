"""Arrow tables, from Parquet, CSV or ray.data, in whichever layout they have."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from offline_rl.data.blocks import Block, ReadOptions
from offline_rl.data.layouts import native, rllib_episodes
from offline_rl.data.tables import records, roles, steps, values


def layout(schema: pa.Schema, name: str, options: ReadOptions) -> str:
    """`native`, `rllib-episodes`, `rllib-batches`, `transitions` or `steps`."""
    if options.to_steps is not None:
        return "steps"
    if native.is_native(schema):
        return "native"
    if schema.names == ["item"] and schema.types[0] in (pa.binary(), pa.large_binary()):
        return "rllib-episodes"
    if schema.names == ["value"] or "policy_batches" in schema.names:
        return "rllib-batches"
    sources = roles.resolve(schema.names, options.columns, name)
    if steps.is_transition_table(sources) and "binary" in str(schema.field("o_t").type):
        return "transitions"
    return "steps"


def read_table(
    table: pa.Table, label: str, first_row: int, options: ReadOptions
) -> Iterator[Block]:
    if not table.num_rows:
        return
    rows = np.arange(first_row, first_row + table.num_rows)
    kind = layout(table.schema, label.rpartition(", ")[0], options)
    if options.to_steps is not None:
        yield from records.read_through_hook(table, label, rows, options)
    elif kind == "native":
        yield native.from_table(table, label, rows)
    elif kind == "rllib-episodes":
        yield from rllib_episodes.read(table["item"].to_pylist(), label, rows, options)
    elif kind == "rllib-batches" or _holds_batches(table, options):
        yield from records.read_records(zip(rows, table.to_pylist(), strict=True), label, options)
    else:
        pairs = zip(table.columns, table.schema, strict=True)
        columns = {field.name: values.tensor_column(column, field) for column, field in pairs}
        yield from steps.to_steps(columns, label, rows, options)


def _holds_batches(table: pa.Table, options: ReadOptions) -> bool:
    first = table.slice(0, 1).to_pylist()[0]
    return records.kind_of(first, records.roles_by_name(options)) != "step"
