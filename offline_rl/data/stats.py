"""`DatasetStats`: counts, ranges and bad values, from one pass with no decoding."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names, limits, memory
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array, Space, Spaces

# The columns of the table that add up over an episode's transitions.
_TOTALS = ("length", "return", "terminated", "truncated", "lacks_final_obs")
# A float column holds choices only if they are whole numbers that are smaller than this.
_MOST_FLOAT_CHOICES = 256
_TABLES_MERGED_AT_ONCE = 64
# The table of episodes is in memory as its parts, as their concatenation, and while being sorted.
_TABLE_COPIES = 3
_LABELLED = ("obs", "action")
# A column's different values are counted until there are more than this.
MOST_COUNTED = 2**14
# A block with coded labels or baked stages keeps its `content_hashes` from before in this column.
CONTENT_HASH = "@content"


@dataclasses.dataclass
class Finding:
    """A problem in a column: where it first appears, and in how many rows."""

    column: str
    place: str
    problem: str
    count: int

    def __str__(self) -> str:
        more = f" (and in {self.count - 1} more rows)" if self.count > 1 else ""
        return f"{self.place}{more}: '{self.column}' {self.problem}"


class DataSize(NamedTuple):
    """Episodes or fragments, rows of observations, and bytes with images still encoded."""

    entries: int
    rows: int
    nbytes: int

    @staticmethod
    def of(block: Episodes) -> "DataSize":
        return DataSize(len(block), int(block.obs_offsets[-1]), block.nbytes)

    def plus(self, other: "DataSize") -> "DataSize":
        return DataSize(
            self.entries + other.entries, self.rows + other.rows, self.nbytes + other.nbytes
        )


class ValueRange(NamedTuple):
    """The bounds of each of a column's components, and whether all its values are whole."""

    low: Array
    high: Array
    is_whole: bool

    def union(self, other: "ValueRange") -> "ValueRange":
        low = np.minimum(self.low, other.low)
        high = np.maximum(self.high, other.high)
        return ValueRange(low, high, self.is_whole and other.is_whole)


@dataclasses.dataclass
class DatasetStats:
    """Made for each block with `of`, and joined with `merge`."""

    # One row an episode. Single transitions are added up by their episode id.
    table: Columns
    ordered: bool
    size: DataSize
    # For actions, rewards and Discrete observations.
    ranges: dict[str, ValueRange] = dataclasses.field(default_factory=dict)
    not_finite: dict[str, Finding] = dataclasses.field(default_factory=dict)
    # Actions that are outside their declared space.
    outside: dict[str, Finding] = dataclasses.field(default_factory=dict)
    # How often each value comes, for text, Discrete observations, and actions that are one number.
    counts: dict[str, collections.Counter[Any]] = dataclasses.field(default_factory=dict)
    # For actions that are vectors: whether every row is one-hot.
    one_hot: dict[str, bool] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(block: Episodes, spaces: Spaces, fills: bool = False) -> "DatasetStats":
        """The statistics of one block. With `fills`, missing observation values are no fault."""
        stats = DatasetStats(_episode_table(block), block.ordered, DataSize.of(block))
        for name, column in block.columns.items():
            if isinstance(column, np.ndarray) and not name.startswith("@"):
                stats._check_column(block, name, spaces.get(name), fills)
            elif isinstance(column, pa.LargeStringArray) and column_names.root(name) in _LABELLED:
                stats.counts[name] = _text_counts(block, name)
        stats._add_up_transitions()
        return stats

    @staticmethod
    def merge(parts: Iterable["DatasetStats"], budget: int | None = None) -> "DatasetStats":
        remaining = iter(parts)
        total = next(remaining)
        tables = [total.table]
        table_bytes = 0
        for part in remaining:
            tables.append(part.table)
            if total.ordered:
                table_bytes += cols.nbytes(part.table)
                what = f"A table of {total.size.entries:,} episodes or more"
                memory.require(_TABLE_COPIES * table_bytes, budget, what)
            total.size = total.size.plus(part.size)
            for name, values in part.ranges.items():
                total.ranges[name] = total.ranges.get(name, values).union(values)
            for name, counts in part.counts.items():
                total.counts[name] = _merged_counts(total.counts.get(name), counts)
            for name, one_hot in part.one_hot.items():
                total.one_hot[name] = total.one_hot.get(name, True) and one_hot
            _merge_findings(total.not_finite, part.not_finite)
            _merge_findings(total.outside, part.outside)
            if not total.ordered and len(tables) > _TABLES_MERGED_AT_ONCE:
                total.table = cols.concat_all(tables)
                total._add_up_transitions()
                tables = [total.table]
        total.table = cols.concat_all(tables)
        total._add_up_transitions()
        return total

    @property
    def episodes(self) -> int:
        return len(self.table["id"])

    @property
    def steps(self) -> int:
        return self.total("length")

    @property
    def finite_returns(self) -> Array:
        returns: Array = self.table["return"]
        return np.asarray(returns[np.isfinite(returns)])

    def total(self, name: str) -> int:
        return int(self.table[name].sum())

    def inferred_space(self, name: str, shape: tuple[int, ...], dtype: str) -> Space:
        """An action's space, from the range of its values.

        Whole numbers give a discrete space. In a float column, they must also be small scalars.
        """
        low, high, is_whole = self.ranges[name]
        first_choice = np.minimum(low, 0)
        is_discrete = is_whole and (high - first_choice).max() < limits.DISCRETE_CHOICES
        if np.dtype(dtype).kind == "f":
            is_discrete = (
                is_discrete
                and not shape
                and -_MOST_FLOAT_CHOICES < low[0] < high[0] < _MOST_FLOAT_CHOICES
            )
            dtype = "int64"
        if is_discrete:
            return Space.of(True, shape, dtype, first_choice, np.maximum(high, 1))
        return Space.of(False, shape, "float32", low, high)

    def _check_column(self, block: Episodes, name: str, space: Space | None, fills: bool) -> None:
        column = block.columns[name]
        not_finite = block.not_finite(name, fills)
        if not_finite.any():
            self.not_finite[name] = _finding(block, name, not_finite, "holds NaN or infinity.")
        root = column_names.root(name)
        is_discrete_obs = root == "obs" and column.ndim == 1 and column.dtype.kind in "iu"
        if not (root in ("action", "reward") or is_discrete_obs) or not_finite.all():
            return
        rows = column.reshape(len(column), -1)
        self.ranges[name] = _range_of(rows[~not_finite] if not_finite.any() else rows)
        if root != "reward" and (is_discrete_obs or space is None or space.discrete):
            self._count_values(name, column[~not_finite])
        if root == "action" and space is not None and space.size == rows.shape[1]:
            outside = _outside(rows, space) & ~not_finite
            if outside.any():
                problem = f"is outside the action space {space}."
                self.outside[name] = _finding(block, name, outside, problem)

    def _count_values(self, name: str, column: Array) -> None:
        if column[0].size == 1:
            distinct, counts = np.unique(column, return_counts=True)
            pairs = zip(distinct[: MOST_COUNTED + 1].tolist(), counts.tolist(), strict=False)
            self.counts[name] = collections.Counter(dict(pairs))
        elif column.ndim == 2:
            self.one_hot[name] = self.ranges[name].is_whole and bool(is_one_hot(column).all())

    def _add_up_transitions(self) -> None:
        if self.ordered:
            return
        _, first, episode = np.unique(self.table["id"], return_index=True, return_inverse=True)
        totals = {name: np.bincount(episode, self.table[name]) for name in _TOTALS}
        self.table = cols.take_all(self.table, first) | totals


def _text_counts(block: Episodes, name: str) -> collections.Counter[Any]:
    """How many rows have each text. A final observation equal to the one before is not counted."""
    column = block.columns[name]
    is_counted = np.ones(len(column), bool)
    if column_names.root(name) == "obs":
        finals = block.obs_offsets[1:][block.has_final_obs] - 1
        repeats = pc.equal(column.take(finals), column.take(finals - 1)).fill_null(False)
        is_counted[finals] = ~np.asarray(repeats, bool)
    found = column.filter(is_counted).value_counts()
    pairs = zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True)
    return collections.Counter(dict(pairs))


def is_one_hot(rows: Array) -> Array:
    return np.asarray(((rows == 1).sum(axis=1) == 1) & ((rows != 0).sum(axis=1) == 1))


def _merged_counts(
    total: collections.Counter[Any] | None, later: collections.Counter[Any]
) -> collections.Counter[Any]:
    if total is None:
        return later
    # Past the limit, only the values that are known already go on being counted.
    if len(total) > MOST_COUNTED:
        total.update({value: count for value, count in later.items() if value in total})
    else:
        total.update(later)
    return total


def content_hashes(block: Episodes) -> Array:
    """For each episode, a hash of all its actions and of its first and last observation."""
    if CONTENT_HASH in block.columns:
        return np.asarray(block.columns[CONTENT_HASH][block.offsets[:-1]])
    parts = []
    for name in sorted(column_names.under("obs", block.columns)):
        for rows in (block.obs_offsets[:-1], block.obs_offsets[1:] - 1):
            parts.append(cols.fingerprint(cols.take(block.columns[name], rows)))
    t = cols.ranges(np.zeros(len(block), np.int64), block.lengths)
    for name in sorted(column_names.under("action", block.columns)):
        per_step = cols.fingerprint(block.columns[name]) * (2 * t + 1).astype(np.uint64)
        parts.append(np.add.reduceat(per_step, block.offsets[:-1]))
    return mix(*parts)


def with_content_hashes(block: Episodes) -> Episodes:
    """Stores the `content_hashes` in a column, before observations or actions are changed."""
    if not block.ordered or CONTENT_HASH in block.columns:
        return block
    hashes = np.repeat(content_hashes(block), block.lengths)
    return block.replace(columns=block.columns | {CONTENT_HASH: hashes})


def _episode_table(block: Episodes) -> Columns:
    no_hashes = np.zeros(len(block), np.uint64)
    last_steps = block.offsets[1:] - 1
    return {
        "id": block.ids,
        "length": block.lengths,
        "return": block.returns if "reward" in block.columns else np.zeros(len(block)),
        "last_reward": block.columns.get("reward", np.zeros(block.steps))[last_steps],
        "terminated": block.terminated,
        "truncated": block.truncated,
        "lacks_final_obs": ~block.has_final_obs,
        "content": content_hashes(block) if block.ordered else no_hashes,
        "task": _task_hashes(block),
        column_names.FILE: cols.take(block.columns[column_names.FILE], last_steps),
        column_names.ROW: cols.take(block.columns[column_names.ROW], last_steps),
    }


def _task_hashes(block: Episodes) -> Array:
    """For each episode, a hash of the observation's components that are constant whole numbers.

    A task's id or one-hot code is such a component. Only the first, middle and last observations
    are compared.
    """
    first, last = block.obs_offsets[:-1], block.obs_offsets[1:] - 1
    parts = [np.zeros(len(block), np.uint64)]
    for name in sorted(column_names.under("obs", block.columns)):
        column = block.columns[name]
        if isinstance(column, np.ndarray) and column.ndim <= 2 and column.dtype.kind in "biuf":
            rows = column.reshape(len(column), -1)
            start, middle, end = (
                rows[at].astype(float) for at in (first, (first + last) // 2, last)
            )
            stays = (start == middle) & (start == end) & (start == np.floor(start))
            stays &= block.lengths[:, None] > 1
            parts.append(cols.fingerprint(np.where(stays, start, 0.5)))
    return mix(*parts)


def _range_of(rows: Array) -> ValueRange:
    components = np.ascontiguousarray(rows.T, np.float64)
    is_whole = rows.dtype.kind != "f" or bool((components == np.floor(components)).all())
    return ValueRange(components.min(axis=1), components.max(axis=1), is_whole)


def _outside(rows: Array, space: Space) -> Array:
    low, high = space.bounds
    if space.discrete:
        outside = (rows < low) | (rows > high) | (rows != np.floor(rows))
    else:
        # A bound that was rounded to float32 must not count against the action.
        slack = 1e-6 * np.maximum(1, np.abs([low, high]).min(axis=0))
        outside = (rows < low - slack) | (rows > high + slack)
    return np.asarray(outside.any(axis=1))


def _finding(block: Episodes, name: str, rows: Array, problem: str) -> Finding:
    return Finding(name, block.place(name, int(rows.argmax())), problem, int(rows.sum()))


def _merge_findings(total: dict[str, Finding], later: dict[str, Finding]) -> None:
    for name, finding in later.items():
        if name in total:
            total[name].count += finding.count
        else:
            total[name] = finding
