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

# The roles in which a final row still has a value.
_ROLES = ("obs", "t", "episode_start", *roles.IDS, *roles.FLAGS)


def have(ours: str) -> bool:
    """Whether final rows have a value in this column."""
    return column_names.root(ours) in _ROLES or roles.plain(ours) in roles.ENVIRONMENT


def find(table: Mapping[str, Any], sources: roles.Sources, count: int) -> Array:
    """The rows with no action, and no reward that an action could have earned."""
    actions = [table[name] for name in roles.used(sources, column_names.under("action", sources))]
    no_action = is_missing(actions[0], count)
    if not no_action.any():
        return no_action
    for action in actions[1:]:
        no_action &= is_missing(action, count)
    # A NaN may as well be a policy's fault, unless the reward is missing too.
    is_nan = values.present_rows(actions[0]) is None
    if "reward" not in sources:
        return np.zeros(count, bool) if is_nan else no_action
    rewards = table[roles.names_of(sources["reward"])[0]]
    no_reward = is_missing(rewards, count)
    if not is_nan:
        for row in np.flatnonzero(no_action & ~no_reward):
            no_reward[row] = _is_zero(rewards[row])
    return no_action & no_reward


def _is_zero(value: Any) -> bool:
    return bool(np.all((value.as_py() if isinstance(value, pa.Scalar) else value) == 0))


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
