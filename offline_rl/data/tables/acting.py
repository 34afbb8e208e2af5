"""Tables that a policy is to act on. They need no action or reward, and every row is a step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core.columns import Columns
from offline_rl.data.options import ReadOptions
from offline_rl.data.tables import final_rows, roles, values

# An extra column: whether the step lacks an action or a reward that the policy reads later on.
LACKS_OUTCOME = "lacks_outcome"
_OUTCOMES = ("action", "reward")
Table = Mapping[str, Any]


def as_steps(
    table: Table, count: int, options: ReadOptions, place: str
) -> tuple[Table, ReadOptions]:
    """The table with stand-ins for what it need not have, and the options that read it."""
    acting = options.acting
    assert acting is not None
    sources = roles.resolve(table, options, place)
    is_read = {ours: column_names.root(ours) in acting.reads for ours in sources}
    if acting.has_history:
        # All other columns stay, since any of them may show the order of the rows.
        dropped = [ours for ours in sources if _is_outcome(ours) and not is_read[ours]]
        chosen = {
            ours: sources[ours] for ours in sources if ours in options.columns or is_read[ours]
        }
    else:
        dropped = [ours for ours in sources if not is_read[ours]]
        chosen = dict(sources)
    chosen = {ours: theirs for ours, theirs in chosen.items() if ours not in dropped}
    unused = set(roles.used(sources, dropped)) - set(roles.used(chosen, chosen))
    kept = {name: column for name, column in table.items() if name not in unused}

    lacks_outcome = np.zeros(count, bool)
    for name in roles.used(chosen, filter(_is_outcome, chosen)):
        is_missing = final_rows.is_missing(kept[name], count)
        lacks_outcome |= is_missing
        kept[name] = (
            np.ones(count) if is_missing.all() else values.with_stand_ins(kept[name], ~is_missing)
        )
    added = {LACKS_OUTCOME: lacks_outcome}
    if not column_names.under("action", chosen):
        added["action"] = np.ones(count)
    if not acting.has_history:
        added["terminated"] = np.ones(count, bool)
    kept |= {f"@{ours}": column for ours, column in added.items()}
    chosen |= {ours: f"@{ours}" for ours in added}
    return kept, options.replace(columns=chosen)


def keys(table: Table, options: ReadOptions, place: str) -> Columns:
    """The columns that may identify a row: all with one value a row, but for the observations."""
    left_out = observation_columns(table, options, place)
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
