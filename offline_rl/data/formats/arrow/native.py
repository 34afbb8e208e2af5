"""Our own layout, for Parquet and for ray.data: one row an episode, one list a column."""

import dataclasses
import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import TypedDict

from offline_rl.core import column_names, documents
from offline_rl.core.columns import Column, Columns
from offline_rl.core.documents import Versioned
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, MalformedError
from offline_rl.core.specs import Array, SpaceJson, Spaces, spaces_from_json, spaces_to_json
from offline_rl.data.blocks import origin
from offline_rl.data.reading import Reading, ReadingJson
from offline_rl.data.schema import CORE_COLUMNS
from offline_rl.data.tables import scalars, values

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
# Other tools drop the metadata when they rewrite a file.
_PLAIN = json.dumps({"version": VERSION})


def is_native(schema: pa.Schema) -> bool:
    return _METADATA_KEY in (schema.metadata or {}) or set(_FIELDS) <= set(schema.names)


class _HeaderJson(TypedDict, total=False):
    spaces: dict[str, SpaceJson]
    reading: ReadingJson


class Header(NamedTuple):
    """What the schema's metadata says of the data."""

    spaces: Spaces
    # Only the names and kinds of the observation's source columns are stored, and open questions.
    reading: Reading


def header_of(schema: pa.Schema, name: str) -> Header:
    fields = documents.from_json(Versioned, (schema.metadata or {}).get(_METADATA_KEY, _PLAIN))
    if fields["version"] != VERSION:
        raise DataError(
            f"{name} has dataset format version {fields['version']}, and this release reads "
            f"version {VERSION}. Upgrade offline-rl."
        )
    fields = documents.checked(_HeaderJson, fields)
    stored = Reading.from_json(fields.get("reading", {}))
    in_roles = [name for name in schema.names if column_names.root(name) in CORE_COLUMNS]
    extras = [name for name in schema.names if name not in in_roles and not name.startswith("@")]
    roles = {name: stored.roles.get(name, (name,)) for name in in_roles}
    reading = Reading(
        roles, stored.kinds, tuple(extras), ends=("with its row",), questions=stored.questions
    )
    return Header(spaces_from_json(fields.get("spaces", {})), reading)


def to_table(episodes: Episodes, header: Header | None = None) -> pa.Table:
    table = {name: pa.array(getattr(episodes, field)) for name, field in _FIELDS.items()}
    table["@history"] = pa.array(np.full(len(episodes), episodes.history))
    table["@ordered"] = pa.array(np.full(len(episodes), episodes.ordered))
    for name, column in episodes.columns.items():
        if not name.startswith("@"):
            table[name] = pa.LargeListArray.from_arrays(
                episodes.offsets_for(name), to_arrow(column)
            )
    spaces, reading = header or Header({}, Reading())
    fields = {
        "version": VERSION,
        "spaces": spaces_to_json(spaces),
        "reading": dataclasses.replace(
            reading.of_observations(), questions=reading.questions
        ).to_json(),
    }
    return pa.table(table, metadata={_METADATA_KEY: json.dumps(fields)})


def to_arrow(column: Column) -> pa.Array:
    if not isinstance(column, np.ndarray):
        return column
    array = pa.array(column.ravel())
    for size in reversed(column.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def from_table(table: pa.Table, label: str, rows: Array) -> Episodes:
    fields = {field: table[name].to_numpy() for name, field in _FIELDS.items()}
    fields["ids"] = scalars.to_ids(values.to_columns("", table["@id"])[""])
    history = int(table["@history"][0].as_py())
    ordered = bool(table["@ordered"][0].as_py())
    episodes = Episodes({}, history=history, ordered=ordered, **fields)
    if episodes.lengths.min() < 1 or not column_names.under("obs", table.column_names):
        raise MalformedError("expected episodes with steps and observations")
    for name in table.column_names:
        if not name.startswith("@"):
            lengths = np.diff(episodes.offsets_for(name))
            episodes.columns.update(_flattened(name, table[name].combine_chunks(), lengths))
    episodes.columns.update(origin(label, np.repeat(rows, episodes.lengths)))
    return episodes


def _flattened(name: str, lists: pa.Array, lengths: Array) -> Columns:
    if not np.array_equal(pc.list_value_length(lists), lengths):
        raise MalformedError(f"the lengths of '{name}' disagree with '@steps'")
    rows = lists.flatten()
    # Text stays text, even if it looks like a column that RLlib packed.
    return {name: rows} if values.is_text(rows) else values.to_columns(name, rows)
