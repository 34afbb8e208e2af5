"""Episodes as a pandas table, with one row a step."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Array
from offline_rl.data.reading import Reading

# A longer vector stays one column, of arrays.
_MOST_COMPONENTS = 256


def steps_of(block: Episodes, reading: Reading) -> dict[str, Any]:
    """The block's columns for pandas, each with a row a step. Final observations are left out."""
    position = cols.ranges(np.zeros_like(block.lengths), block.lengths)
    is_last = position == np.repeat(block.lengths - 1, block.lengths)
    table = {
        "episode_id": np.repeat(block.ids, block.lengths),
        "t": position + np.repeat(block.first_step, block.lengths),
    }
    for name in block.specs:
        rows = np.asarray(block.decoded(name))
        rows = rows[block.obs_rows] if column_names.root(name) == "obs" else rows
        table |= components(name, rows, reading, taken=table)
    for flag in ("terminated", "truncated"):
        table[flag] = np.repeat(getattr(block, flag), block.lengths) & is_last
    return table


def components(
    name: str, rows: Array, reading: Reading, taken: Iterable[str] = ()
) -> dict[str, Any]:
    """A column for each component of `rows`, under the source's own names where those are known."""
    ours = name.replace("/", ".")
    if rows.ndim > 2 or rows[0].size > _MOST_COMPONENTS:
        return {ours: list(rows)}
    columns = rows.reshape(len(rows), -1).T
    return dict(zip(component_names(name, rows.shape[1:], reading, taken), columns, strict=True))


def component_names(
    name: str, shape: tuple[int, ...], reading: Reading, taken: Iterable[str] = ()
) -> list[str]:
    ours = name.replace("/", ".")
    sources = reading.roles.get(name, ())
    count = int(np.prod(shape))
    is_feature = column_names.root(name) in ("obs", "action") and (count > 1 or "/" in name)
    if is_feature and len(sources) == count and not set(sources) & set(taken):
        return list(sources)
    return [f"{ours}_{index}" for index in range(count)] if shape else [ours]
