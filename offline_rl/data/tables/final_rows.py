"""Rows that may hold only an episode's final observation. Stitching checks their place."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names
from offline_rl.core.specs import Array
from offline_rl.data.tables import roles, values

# The roles in which a final row may still have a value.
_ROLES = ("obs", "reward", "t", "order_by", "episode_start", *roles.IDS, *roles.FLAGS)


def have(ours: str) -> bool:
    """Whether final rows have a value in this column."""
    return column_names.root(ours) in _ROLES


def find(table: Mapping[str, Any], sources: roles.Sources, count: int) -> Array:
    """The rows with no action, in a table that has actions."""
    actions = [table[name] for name in roles.used(sources, column_names.under("action", sources))]
    no_action = is_missing(actions[0] if actions else None, count)
    if not no_action.any():
        return no_action
    for action in actions[1:]:
        no_action &= is_missing(action, count)
    if values.present_rows(actions[0]) is not None:
        return no_action
    # A NaN action may come from a faulty policy, so it counts only if the reward is missing too.
    rewards = table[roles.names_of(sources["reward"])[0]] if "reward" in sources else None
    return no_action & is_missing(rewards, count)


def is_missing(raw: Any, count: int) -> Array:
    """Which rows are null, or all NaN."""
    if isinstance(raw, pa.Array | pa.ChunkedArray):
        return np.array(pc.is_null(raw, nan_is_null=True))
    if isinstance(raw, list):
        return np.array([row is None or _is_nan(row) for row in raw], bool)
    if isinstance(raw, np.ndarray) and raw.dtype.kind == "f" and raw.size:
        return np.asarray(np.isnan(raw).reshape(count, -1).all(axis=1))
    return np.zeros(count, bool)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
