"""Cuts blocks of steps into segments: runs of rows that plainly follow each other.

The index has a row for each segment, so a tidy log needs about one for each episode.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names, images
from offline_rl.core import columns as cols
from offline_rl.core.column_names import FILE, ROW
from offline_rl.core.columns import Column, Columns
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array
from offline_rl.data.blocks import HAS_NEXT, IS_FINAL
from offline_rl.data.options import ReadOptions
from offline_rl.data.tables import hints, roles
from offline_rl.data.tables.hints import Hint

# A stretch is a run of adjacent rows in a file that belong to one segment, from `position` in that
# segment on. Most segments are one stretch.
STRETCH = np.dtype([("length", "i4"), ("segment", "i4"), ("position", "i4")])
# The placeholder actions that loggers write where there is none. The index stores a placeholder as
# its position in this tuple plus 1, and any other action as 0.
DUMMIES = (0, -1)
# With fewer changes of trajectory in a block, sorting its rows by trajectory saves nothing.
_FEWEST_TURNS = 1024


class Trend(NamedTuple):
    """How a watched column changes from one row to the next, in some pairs of rows."""

    pairs: int = 0
    rises: int = 0
    falls: int = 0
    # The pairs in whose first row it is not 0.
    sets: int = 0

    @staticmethod
    def of(before: Array, after: Array) -> "Trend":
        counts = map(np.count_nonzero, (after > before, after < before, before))
        return Trend(len(before), *map(int, counts))

    def plus(self, other: "Trend") -> "Trend":
        return Trend(*map(sum, zip(self, other, strict=True)))

    @property
    def changes(self) -> int:
        return self.rises + self.falls


@dataclasses.dataclass
class Tally:
    """Counts over all rows. The index cannot give these, as it keeps only each segment's ends."""

    # Counts of rows. The keys are `"no reward"`; 1 or 2, for an action in `DUMMIES`; `("repeats",
    # hint)`, for a copy of the row before with the same value of that hint; and `("unlike the
    # action", source)`, for rows in which that observed column is not the action.
    rows: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    # How each hint changes between adjacent rows within segments.
    trends: dict[Hint, Trend] = dataclasses.field(default_factory=dict)
    # For `action` and `reward`: the hashes of up to two different values seen in the second step of
    # a segment. They show whether that value varies at all.
    seconds: dict[str, set[int]] = dataclasses.field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        self.rows.update(other.rows)
        for hint, trend in other.trends.items():
            self.trends[hint] = self.trends.get(hint, Trend()).plus(trend)
        for role, values in other.seconds.items():
            self.seconds[role] = set(sorted(values | self.seconds.get(role, set()))[:2])


def cut(steps: Columns, options: ReadOptions, by_record: bool) -> tuple[Columns, Array, Tally]:
    """Cuts a block into segments, and returns those, its stretches and its tally.

    The segments are a table with one row each, in the order of their first rows. `by_record` makes
    each record of several steps an episode.
    """
    ended = steps["terminated"] | steps["truncated"]
    if by_record:
        ended |= _at_edge_of_long_record(in_same_record(steps)) & ~steps[HAS_NEXT]
    steps = steps | {"@ended": ended, "@actor": _actors(steps)}
    order = _reading_order(steps, options)
    if order is not None:
        steps = cols.take_all(steps, order)
    dummy = _dummy_actions(steps)
    is_paid = steps["reward"] != 0 if "reward" in steps else np.zeros(len(ended), bool)
    is_blank = _blank_rows(steps, (dummy == 1) & ~is_paid)
    follows = _follows(steps) & (is_blank[1:] == is_blank[:-1]) & (not options.row_by_row)
    first = np.flatnonzero(np.append(True, ~follows))
    last = np.append(first[1:], len(ended)) - 1

    outcomes = {role: _hashes(steps, role) for role in ("action", "reward")}
    contents = outcomes["action"] + 3 * outcomes["reward"]
    segments = _ends_of_segments(steps, first, last) | {
        # Its rows hold nothing but zeros, or nothing at all.
        "is_blank": is_blank[first],
        "first_is_paid": is_paid[first],
        "first_dummy": dummy[first],
        "last_dummy": dummy[last],
        # A hash of all its actions and rewards. Those of neighbouring segments add up.
        "content": np.add.reduceat(contents, first),
    }
    is_step = ~is_blank & ~steps[IS_FINAL]
    tally = Tally(collections.Counter({"no reward": np.count_nonzero(is_step & ~is_paid)}))
    for number in range(1, len(DUMMIES) + 1):
        tally.rows[number] = int((is_step & (dummy == number)).sum())
    for role, hashes in outcomes.items():
        tally.seconds[role] = set(np.unique(hashes[first[last > first] + 1])[:2].tolist())
    for hint, values in hints.among(steps).items():
        tally.trends[hint] = Trend.of(values[:-1][follows], values[1:][follows])
        if hint.role in ("t", "clock"):
            is_alike = (np.diff(values) == 0) & (np.diff(contents) == 0)
            rows = np.flatnonzero(is_alike)
            repeats = _hashes(steps, "obs", rows) == _hashes(steps, "obs", rows + 1)
            tally.rows["repeats", hint] = int(repeats.sum())

    if order is None:
        stretches = np.zeros(len(first), STRETCH)
        stretches["length"], stretches["segment"] = segments["length"], np.arange(len(first))
        return segments, stretches, tally
    by_first_row = np.argsort(-order[first] if options.newest_first else order[first])
    stretches = _stretches(order, segments["length"], np.argsort(by_first_row))
    return cols.take_all(segments, by_first_row), stretches, tally


def _ends_of_segments(steps: Columns, first: Array, last: Array) -> Columns:
    """What linking needs to know of each segment. `first` and `last` are their rows in `steps`."""
    segments = {
        "length": (last - first + 1).astype(np.int32),
        # Where its first row was read: an index into the labels, and the number that follows.
        "label": steps[FILE].indices.to_numpy()[first].astype(np.int32),
        "row": steps[ROW][first],
        # A hash of the agent, the policy and the environment.
        "actor": steps["@actor"][first],
        "starts": steps["episode_start"][first],
        "ended": steps["@ended"][last],
        "terminated": steps["terminated"][last],
        "has_next": steps[HAS_NEXT][last],
        # It is one row, which has no action.
        "is_final": steps[IS_FINAL][first],
        # Hashes of its first observation, and of the one after its last.
        "first_obs": _hashes(steps, "obs", first),
        "next_obs": _hashes(steps, "next_obs", last),
    }
    if "episode_id" in steps:
        segments["id"] = steps["episode_id"][first]
    if "t" in steps:
        segments["t"] = steps["t"][first].astype(np.float64)
    for hint, values in hints.among(steps).items():
        # `[segments, 2]`: the hint's value in each segment's first and last row.
        segments[hint.key] = np.column_stack([values[first], values[last]])
    return segments


def _reading_order(steps: Columns, options: ReadOptions) -> Array | None:
    """The block's rows in the order to cut them in, or None for their own.

    Where trajectories take turns, each row would be a segment unless they were brought together.
    """
    rows = np.arange(len(steps[ROW]))[:: -1 if options.newest_first else 1]
    keys = [steps[name][rows] for name in ("@actor", "episode_id") if name in steps]
    turns = np.any([key[1:] != key[:-1] for key in keys], axis=0).sum()
    if turns >= _FEWEST_TURNS:
        rows = rows[np.lexsort([*keys, steps[FILE].indices.to_numpy()[rows]])]
    return rows if (np.diff(rows) != 1).any() else None


def _stretches(order: Array, lengths: Array, numbers: Array) -> Array:
    """A stretch for each row, in the file's order. `numbers` are those of the segments."""
    stretches = np.ones(len(order), STRETCH)
    stretches["segment"][order] = np.repeat(numbers, lengths)
    stretches["position"][order] = cols.ranges(np.zeros_like(lengths), lengths)
    return stretches


def _follows(steps: Columns) -> Array:
    """`[rows - 1]`: whether the flags, ids, `t` and `next_obs` all put the next row one step on."""
    is_final = steps[IS_FINAL]
    follows = ~(steps["@ended"][:-1] | is_final[:-1] | is_final[1:] | steps["episode_start"][1:])
    follows &= np.diff(steps[FILE].indices.to_numpy()) == 0
    for name in steps.keys() & {"@actor", "episode_id"}:
        follows &= steps[name][1:] == steps[name][:-1]
    if "t" in steps:
        follows &= np.diff(steps["t"].astype(np.float64)) == 1
    has_next = steps[HAS_NEXT][:-1]
    for name in column_names.under("obs", steps) if has_next.any() else ():
        follows &= _equal_rows(steps[f"next_{name}"][:-1], steps[name][1:]) | ~has_next
    return np.asarray(follows)


def _actors(steps: Columns) -> Array:
    actors = np.zeros(len(steps[ROW]), np.uint32)
    for ids in (steps[name] for name in roles.ACTORS if name in steps):
        numbers = cols.fingerprint(ids) if ids.dtype.kind == "U" else ids
        actors = mix(actors, numbers).astype(np.uint32)
    return actors


def _dummy_actions(steps: Columns) -> Array:
    """For each row: the position of its action in `DUMMIES`, from 1, or else 0."""
    actions = [steps[name] for name in column_names.under("action", steps)]
    rows = np.arange(len(steps[ROW]))
    dummy = np.zeros(len(rows), np.int8)
    for number, value in enumerate(DUMMIES, 1):
        dummy[_all_equal(actions, rows, value)] = number
    return dummy


def _blank_rows(steps: Columns, has_no_outcome: Array) -> Array:
    """The rows that are all zeros, or that have no action and NaN for an observation."""
    names = [*column_names.under("obs", steps), *column_names.under("next_obs", steps)]
    columns = [steps[name] for name in names]
    is_blank = np.zeros_like(has_no_outcome)
    if not all(isinstance(column, np.ndarray) for column in columns):
        return is_blank
    # One or two numbers may really be 0, so a blank row needs more zeros than that.
    if sum(column[0].size for column in columns) > 2:
        is_blank[_all_equal(columns, np.flatnonzero(has_no_outcome), 0)] = True
    finals = np.flatnonzero(steps[IS_FINAL])
    is_nan = np.isnan(columns[0][finals])
    is_blank[finals] = is_nan.all(axis=tuple(range(1, is_nan.ndim)))
    return is_blank


def _all_equal(columns: Sequence[Column], rows: Array, value: int) -> Array:
    """Those of `rows` in which every column holds only this value."""
    if not columns or not all(isinstance(column, np.ndarray) for column in columns):
        return rows[:0]
    for column in columns:
        flat = column.reshape(len(column), -1)
        # The first number rules out most rows, at little cost.
        rows = rows[flat[rows, 0] == value]
        if flat.shape[1] > 1:
            rows = rows[(flat[rows] == value).all(axis=1)]
    return rows


def in_same_record(steps: Columns) -> Array:
    """For each row: whether the next is from the same record."""
    record = steps[ROW]
    label = steps[FILE].indices.to_numpy()
    return np.append((record[1:] == record[:-1]) & (label[1:] == label[:-1]), False)


def _at_edge_of_long_record(goes_on: Array) -> Array:
    """The last step of each record of several steps, and the step before its first."""
    is_last = ~goes_on & np.append(False, goes_on[:-1])
    is_before_first = ~goes_on & np.append(goes_on[1:], False)
    return np.asarray(is_last | is_before_first)


def _hashes(steps: Columns, role: str, rows: Array | slice = slice(None)) -> Array:
    """A hash of a role's columns in each of these rows. A row with no action has action hash 0."""
    hashes = np.zeros(len(steps[ROW][rows]), np.uint64)
    for name in sorted(column_names.under(role, steps)):
        hashes = 31 * hashes + cols.fingerprint(cols.take(steps[name], rows))
    return hashes * ~steps[IS_FINAL][rows] if role == "action" else hashes


def _equal_rows(left: Column, right: Column) -> Array:
    if not len(left):
        return np.empty(0, bool)
    if isinstance(left, np.ndarray):
        same = cols.comparable(left) == cols.comparable(right)
    else:
        same = np.asarray(pc.equal(images.frames(left), images.frames(pa.array(right))))
    # Few rows differ, and `all` along a short axis is slow.
    equal = np.ones(len(left), bool)
    equal[np.flatnonzero(~same) // (same.size // len(left))] = False
    return equal
