"""Tables that a policy is to act on. They need no action or reward, and every row is a step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core.columns import Columns
from offline_rl.core.specs import Array
from offline_rl.data.options import UNUSED, ReadOptions
from offline_rl.data.tables import final_rows, roles, values

# An extra column: whether the step lacks an action or a reward that the policy reads later on.
LACKS_OUTCOME = "lacks_outcome"
_OUTCOMES = ("action", "reward")
Table = Mapping[str, Any]


def as_steps(
    table: Table, count: int, options: ReadOptions, place: str
) -> tuple[Table, ReadOptions]:
    """The table's columns that the policy reads, and the options that read them."""
    acting = options.acting
    assert acting is not None
    sources = roles.resolve(table, options, place)
    reads = acting.reads | ({"policy"} if options.policy else set())
    is_read = {ours: column_names.root(ours) in reads for ours in sources}
    if acting.has_history:
        # All other columns stay, since any of them may show the order of the rows.
        dropped = [ours for ours in sources if _is_outcome(ours) and not is_read[ours]]
    else:
        dropped = [ours for ours in sources if not is_read[ours]]
    gaps = {
        ours: _gaps(table, sources[ours], count)
        for ours in filter(_is_outcome, sources)
        if is_read[ours]
    }
    dropped += [ours for ours in gaps if gaps[ours].all()]
    chosen = {
        ours: f"-{theirs}" if roles.is_opposite(ours, sources, options) else theirs
        for ours, theirs in sources.items()
        if ours not in dropped and (is_read[ours] or ours in options.columns)
    }
    unused = set(roles.used(sources, dropped)) - set(roles.used(sources, chosen))
    kept = {name: column for name, column in table.items() if name not in unused}
    for ours in gaps.keys() & chosen.keys():
        for name in kept.keys() & roles.names_of(sources[ours]):
            kept[name] = values.with_stand_ins(kept[name], ~gaps[ours])

    present = set(map(column_names.root, chosen))
    added: dict[str, Any] = {
        ours: [row] * count
        for ours, row in acting.stand_ins.items()
        if column_names.root(ours) not in present
    }
    added[LACKS_OUTCOME] = np.any([np.full(count, bool(added)), *gaps.values()], axis=0)
    if not acting.has_history:
        added["terminated"] = np.ones(count, bool)
    kept |= {f"@{ours}": column for ours, column in added.items()}
    chosen |= {ours: f"@{ours}" for ours in added}
    if UNUSED in options.columns:
        chosen[UNUSED] = roles.names_of(options.columns[UNUSED])
    return kept, options.replace(columns=chosen)


def _gaps(table: Table, source: str | list[str], count: int) -> Array:
    """The rows that lack one of these columns. A `key=value` folder's column is never missing."""
    missing = [final_rows.is_missing(table.get(name), count) for name in roles.names_of(source)]
    return np.asarray(np.any(missing, axis=0))


def keys(table: Table, options: ReadOptions, place: str) -> Columns:
    """The columns that may identify a row: every scalar column that is not an observation."""
    left_out = observation_columns(table, options, place) | {roles.INDEX}
    found = {name: _as_arrow(column) for name, column in table.items() if name not in left_out}
    return {name: column for name, column in found.items() if column is not None}


def observation_columns(table: Table, options: ReadOptions, place: str) -> set[str]:
    sources = roles.resolve(table, options, place)
    observed = [ours for ours in sources if column_names.root(ours) in ("obs", "next_obs")]
    others = sources.keys() - observed
    return set(roles.used(sources, observed)) - set(roles.used(sources, others))


def _is_outcome(ours: str) -> bool:
    return column_names.root(ours) in _OUTCOMES


def _as_arrow(column: Any) -> Any:
    if isinstance(column, Mapping) or getattr(column, "ndim", 1) != 1:
        return None
    try:
        array = column if isinstance(column, pa.Array | pa.ChunkedArray) else pa.array(column)
    except (pa.ArrowException, OverflowError):
        array = pa.array([None if cell is None else str(cell) for cell in column])
    return None if pa.types.is_nested(array.type) or "binary" in str(array.type) else array
