"""Gives the parts of a nested column names of their own, where a role needs one."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from offline_rl.data.options import ReadOptions
from offline_rl.data.tables import roles, values

Table = Mapping[str, Any]


def with_named_parts(table: Table, options: ReadOptions, is_record: bool = False) -> Table:
    """Splits nested columns into dotted ones: TorchRL's `next`, and any the user named a part of.

    Choosing `obs.cash` splits `obs`, for example. With `is_record`, `table` is one record, so only
    its dict values are split.
    """
    chosen = [roles.plain(name) for name in roles.chosen_names(options)]
    if not chosen and "next" not in table:
        return table
    opened = {}
    for name, column in table.items():
        parts = _parts(column, is_record) if _must_open(roles.plain(name), chosen) else None
        if parts is None:
            opened[name] = column
        else:
            named = {f"{name}.{key}": part for key, part in parts.items()}
            opened |= with_named_parts(named, options, is_record)
    return opened


def _must_open(name: str, chosen: list[str]) -> bool:
    if name == "next" or any(source.startswith(name + ".") for source in chosen):
        return True
    # The next observation is split wherever the observation is.
    for source in chosen:
        stem, *path = source.split(".")
        for depth in range(len(path)):
            if name in roles.names_after(".".join([stem, *path[:depth]])):
                return True
    return False


def _parts(column: Any, is_record: bool) -> Table | None:
    """The parts of a nested column by key, or None if it is not nested."""
    if isinstance(column, Mapping):
        return column
    if is_record:
        return None
    if isinstance(column, pa.Array | pa.ChunkedArray):
        if pa.types.is_struct(column.type):
            return values.struct_fields(column)
        if not pa.types.is_map(column.type):
            return None
        column = column.to_pylist(maps_as_pydicts="strict")
    if not isinstance(column, list) or not any(isinstance(row, Mapping) for row in column):
        return None
    return values.dicts_as_columns([row if isinstance(row, Mapping) else {} for row in column])
