"""From a table's own end flags to `terminated` and `truncated`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core.columns import Columns
from offline_rl.core.specs import Array

_TIME_LIMIT_KEY = "TimeLimit.truncated"
# An RL discount factor is 0 at an end, and otherwise at least this. A `discount` column with
# smaller values is taken to be something else, such as a discount on a price.
_LOWEST_DISCOUNT = 0.8


def settle(steps: Columns, table: Mapping[str, Any], count: int) -> None:
    """Replaces the end flags in `steps` with `terminated` and `truncated`, never both in a row."""
    never = np.zeros(count, bool)
    if ends_by_discount(steps):
        steps["done"] = steps.pop("discount") == 0
    done = steps.pop("done", never)
    truncated = steps.get("truncated")
    if truncated is None:
        truncated = _time_limit_marks(table.get("infos", table.get("info")), never)
    terminated = steps.get("terminated", done & ~truncated)
    steps["terminated"] = terminated
    steps["truncated"] = (truncated | done) & ~terminated


def ends_by_discount(names: Mapping[str, Any]) -> bool:
    return "discount" in names and "done" not in names and "terminated" not in names


def is_discount_factor(numbers: Array) -> bool:
    return bool(((numbers == 0) | ((numbers >= _LOWEST_DISCOUNT) & (numbers <= 1))).all())


def _time_limit_marks(infos: Any, never: Array) -> Array:
    """The rows whose info has Gym's `TimeLimit.truncated`, where infos are one nested column."""
    if isinstance(infos, pa.Array | pa.ChunkedArray) and _TIME_LIMIT_KEY in str(infos.type):
        infos = infos.to_pylist()
    if not isinstance(infos, list) or len(infos) != len(never):
        return never
    return np.array(
        [isinstance(info, dict) and info.get(_TIME_LIMIT_KEY) is True for info in infos]
    )
