"""Our own layout, for Parquet and for ray.data: one row an episode, one list a column."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names
from offline_rl.core.columns import Column
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, MalformedError
from offline_rl.core.specs import Array, Spaces, spaces_from_json, spaces_to_json
from offline_rl.data.blocks import origin
from offline_rl.data.tables import values

VERSION = 1
_METADATA_KEY = b"offline_rl"
_FIELDS = {
    "@id": "ids",
    "@steps": "lengths",
    "@first_step": "first_step",
    "@terminated": "terminated",
    "@truncated": "truncated",
    "@has_final_obs": "has_final_obs",
}


def is_native(schema: pa.Schema) -> bool:
    return _METADATA_KEY in (schema.metadata or {}) or set(_FIELDS) <= set(schema.names)


def spaces_of(schema: pa.Schema, name: str) -> Spaces:
    header = json.loads((schema.metadata or {}).get(_METADATA_KEY, "{}"))
    if header.get("version", VERSION) != VERSION:
        raise DataError(
            f"{name} has dataset format version {header['version']}, and this release reads "
            f"version {VERSION}. Upgrade offline-rl."
        )
    return spaces_from_json(header.get("spaces", {}))


def to_table(episodes: Episodes, spaces: Spaces) -> pa.Table:
    table = {name: pa.array(getattr(episodes, field)) for name, field in _FIELDS.items()}
    table["@history"] = pa.array(np.full(len(episodes), episodes.history))
    table["@ordered"] = pa.array(np.full(len(episodes), episodes.ordered))
    for name, column in episodes.columns.items():
        if not name.startswith("@"):
            table[name] = pa.LargeListArray.from_arrays(
                episodes.offsets_for(name), to_arrow(column)
            )
    header = {"version": VERSION, "spaces": spaces_to_json(spaces)}
    return pa.table(table, metadata={_METADATA_KEY: json.dumps(header)})


def to_arrow(column: Column) -> pa.Array:
    if not isinstance(column, np.ndarray):
        return column
    array = pa.array(column.ravel())
    for size in reversed(column.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def from_table(table: pa.Table, label: str, rows: Array) -> Episodes:
    fields = {field: table[name].to_numpy() for name, field in _FIELDS.items()}
    fields["ids"] = values.to_ids(values.to_columns("", table["@id"])[""])
    history, ordered = table["@history"][0].as_py(), table["@ordered"][0].as_py()
    episodes = Episodes({}, history=int(history), ordered=bool(ordered), **fields)
    if episodes.lengths.min() < 1 or not column_names.under("obs", table.column_names):
        raise MalformedError("expected episodes with steps and observations")
    for name in table.column_names:
        if not name.startswith("@"):
            lists = table[name].combine_chunks()
            if not np.array_equal(pc.list_value_length(lists), np.diff(episodes.offsets_for(name))):
                raise MalformedError(f"the lengths of '{name}' disagree with '@steps'")
            rows_of = lists.flatten()
            is_text = pa.types.is_large_string(rows_of.type)
            episodes.columns.update(
                {name: rows_of} if is_text else values.to_columns(name, rows_of)
            )
    episodes.columns.update(origin(label, np.repeat(rows, episodes.lengths)))
    return episodes
