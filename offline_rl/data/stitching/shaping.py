"""Makes `Episodes` of the sorted rows of whole episodes."""

import dataclasses

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Array
from offline_rl.data.blocks import HAS_NEXT, IS_FINAL

# What the first pass found out about an episode.
EPISODE = np.dtype(
    [
        ("rows", "i8"),
        ("first_step", "i8"),
        # Its id, where the data has none. The pieces of one that is cut take the numbers after it.
        ("number", "i8"),
        ("drops_first_row", "?"),
        # Under `ends="terminated"`: it reaches the end of the log, and so is truncated.
        ("goes_on", "?"),
    ]
)
# These columns say how the rows make episodes, and are not part of them.
STRUCTURE = (
    "next_obs", "terminated", "truncated", "episode_id", "episode_start", "t", "policy", HAS_NEXT,
    IS_FINAL,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Shaper:
    """Turns sorted rows into `Episodes`: sets end flags, and drops rows that are not steps."""

    ordered: bool = True
    # Whether each episode's last row is only its final observation, although it has an action.
    has_final_rows: bool = False
    # Whether a final observation's row stays a step, so that `shift` can move its late values.
    keeps_final_rows: bool = False
    # Whether the reward in a final observation's row is added to the last step's.
    keeps_final_rewards: bool = True
    # The time limit to cut episodes at, where the data does not mark it.
    cut_at: int | None = None

    def __call__(self, steps: Columns, episodes: Array) -> Episodes:
        episodes = self._cut(episodes)
        offsets = cols.offsets_of(episodes["rows"])
        first = offsets[:-1]
        last = offsets[1:] - 1
        is_step = np.ones(offsets[-1], bool)
        is_step[first[episodes["drops_first_row"]]] = False
        is_obs = is_step.copy()

        # Such an episode has its final observation in a row of its own.
        has_final_row = steps[IS_FINAL][last] | self.has_final_rows
        has_next = steps[HAS_NEXT][last] & ~has_final_row
        # Its end flag may be in that row, or in the one before.
        flagged = np.where(has_final_row, np.maximum(first, last - 1), last)
        terminated = steps["terminated"][last] | steps["terminated"][flagged]
        truncated = steps["truncated"][last] | steps["truncated"][flagged] | episodes["goes_on"]
        has_final_row &= not self.keeps_final_rows
        is_step[last[has_final_row]] = False

        columns = _step_columns(steps)
        if self.keeps_final_rewards and has_final_row.any() and "reward" in columns:
            columns["reward"] = rewards = columns["reward"].copy()
            rewards[flagged[has_final_row]] += rewards[last[has_final_row]]
        if not is_step.all():
            columns = cols.take_all(columns, np.flatnonzero(is_step))
        observations = _observations(steps, is_obs, last[has_next])
        result = Episodes(
            columns={**observations, **columns},
            lengths=np.add.reduceat(is_step, first, dtype=np.int64),
            ids=steps["episode_id"][last] if "episode_id" in steps else episodes["number"].copy(),
            first_step=episodes["first_step"].copy(),
            terminated=terminated,
            truncated=truncated & ~terminated,
            has_final_obs=has_next | has_final_row,
            ordered=self.ordered,
        )
        return result if result.lengths.all() else result.select(np.flatnonzero(result.lengths))

    def _cut(self, episodes: Array) -> Array:
        """Cuts episodes at the time limit, or into single transitions if they have no order."""
        longest = self.cut_at if self.ordered else 1
        if longest is None:
            return episodes
        counts = -(-episodes["rows"] // longest)
        pieces = np.repeat(episodes, counts)
        piece_number = cols.ranges(np.zeros_like(counts), counts)
        pieces["rows"] = np.minimum(longest, pieces["rows"] - piece_number * longest)
        pieces["first_step"] = 0
        if self.ordered:
            pieces["number"] += piece_number
        return pieces


def _step_columns(steps: Columns) -> Columns:
    not_per_step = ("obs", *STRUCTURE)
    columns = {name: steps[name] for name in steps if column_names.root(name) not in not_per_step}
    # NumPy's text is for ids only.
    for name in columns.keys() & {"agent", "env_id"}:
        if columns[name].dtype.kind == "U":
            columns[name] = pa.array(columns[name], pa.large_string())
    return columns


def _observations(steps: Columns, is_obs: Array, followed: Array) -> Columns:
    """The rows that `is_obs` marks, with the `next_obs` of the `followed` rows after them."""
    names = column_names.under("obs", steps)
    if is_obs.all() and not len(followed):
        return {name: steps[name] for name in names}
    count = len(is_obs)
    rows = np.insert(np.arange(count), followed + 1, count + np.arange(len(followed)))
    rows = rows[np.insert(is_obs, followed + 1, True)]
    observations = {}
    for name in names:
        final = cols.take(steps[f"next_{name}"], followed)
        observations[name] = cols.take(cols.concat([steps[name], final]), rows)
    return observations
