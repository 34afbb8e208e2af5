"""One pass over the data, with no decoding: counts, ranges, and what looks wrong."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from offline_rl.core import column_names, limits
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array, Space, Spaces

# Episodes that agree in id and in this many first steps are taken for copies.
_COMPARED_STEPS = 4
_TOTALS = ("length", "return", "terminated", "truncated", "lacks_final_obs")


@dataclasses.dataclass
class Finding:
    column: str
    place: str
    problem: str
    count: int

    def __str__(self) -> str:
        more = f" (and in {self.count - 1} more rows)" if self.count > 1 else ""
        return f"{self.place}{more}: '{self.column}' {self.problem}"


class Size(NamedTuple):
    """Episodes or fragments, rows of observations, and bytes with images still encoded."""

    entries: int
    rows: int
    nbytes: int

    @staticmethod
    def of(block: Episodes) -> "Size":
        return Size(len(block), int(block.obs_offsets[-1]), block.nbytes)

    def plus(self, other: "Size") -> "Size":
        return Size(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


@dataclasses.dataclass
class DatasetStats:
    # One row an episode. Single transitions are added up by their episode id.
    table: Columns
    ordered: bool
    size: Size
    # For actions and Discrete observations: the range, and whether all values are whole.
    ranges: dict[str, tuple[Array, Array, bool]]
    not_finite: dict[str, Finding]
    outside: dict[str, Finding]

    @staticmethod
    def of(block: Episodes, spaces: Spaces) -> "DatasetStats":
        table = {
            "id": block.ids,
            "length": block.lengths,
            "return": block.returns if "reward" in block.columns else np.zeros(len(block)),
            "terminated": block.terminated,
            "truncated": block.truncated,
            "lacks_final_obs": ~block.has_final_obs,
            "fingerprint": _fingerprints(block),
        }
        table |= cols.take_all(
            {n: block.columns[n] for n in (column_names.FILE, column_names.ROW)},
            block.offsets[1:] - 1,
        )
        dataset_stats = DatasetStats(table, block.ordered, Size.of(block), {}, {}, {})
        for name, column in block.columns.items():
            if isinstance(column, np.ndarray) and not name.startswith("@"):
                dataset_stats._check(block, name, column, spaces.get(name))
        return dataset_stats._by_episode()

    def _check(self, block: Episodes, name: str, column: Array, space: Space | None) -> None:
        def finding(rows: Array, problem: str) -> dict[str, Finding]:
            if not rows.any():
                return {}
            return {
                name: Finding(name, block.place(name, int(rows.argmax())), problem, int(rows.sum()))
            }

        bad = cols.not_finite(column)
        self.not_finite |= finding(bad, "holds NaN or infinity.")
        is_category = (
            column_names.root(name) == "obs" and column.ndim == 1 and column.dtype.kind in "iu"
        )
        if (column_names.root(name) != "action" and not is_category) or bad.all():
            return
        flat = column.reshape(len(column), -1)
        good = np.ascontiguousarray((flat[~bad] if bad.any() else flat).T, np.float64)
        whole = column.dtype.kind != "f" or bool((good == np.floor(good)).all())
        self.ranges[name] = good.min(axis=1), good.max(axis=1), whole
        if space is not None and not is_category and space.size == flat.shape[1]:
            low, high = space.bounds
            slack = 0 if space.discrete else 1e-6 * np.maximum(1, np.abs([low, high]).min(axis=0))
            outside = (flat < low - slack) | (flat > high + slack)
            outside |= space.discrete and (flat != np.floor(flat))
            self.outside |= finding(
                outside.any(axis=1) & ~bad, f"is outside the action space {space}."
            )

    def _by_episode(self) -> "DatasetStats":
        if not self.ordered:
            _, first, group = np.unique(self.table["id"], return_index=True, return_inverse=True)
            totals = {name: np.bincount(group, self.table[name]) for name in _TOTALS}
            self.table = cols.take_all(self.table, first) | totals
        return self

    @staticmethod
    def merge(surveys: Iterable["DatasetStats"]) -> "DatasetStats":
        remaining = iter(surveys)
        total = next(remaining)
        tables = [total.table]
        for dataset_stats in remaining:
            tables.append(dataset_stats.table)
            total.size = total.size.plus(dataset_stats.size)
            for name, (low, high, whole) in dataset_stats.ranges.items():
                old = total.ranges.get(name, (low, high, whole))
                total.ranges[name] = (
                    np.minimum(low, old[0]),
                    np.maximum(high, old[1]),
                    whole and old[2],
                )
            for ours, theirs in (
                (total.not_finite, dataset_stats.not_finite),
                (total.outside, dataset_stats.outside),
            ):
                for name, found in theirs.items():
                    if ours.setdefault(name, found) is not found:
                        ours[name].count += found.count
            if not total.ordered and len(tables) > 64:
                total.table = cols.concat_all(tables)
                tables = [total._by_episode().table]
        total.table = cols.concat_all(tables)
        return total._by_episode()

    @property
    def episodes(self) -> int:
        return len(self.table["id"])

    @property
    def steps(self) -> int:
        return self.total("length")

    def total(self, name: str) -> int:
        return int(self.table[name].sum())

    def inferred_space(self, name: str, shape: tuple[int, ...], dtype: str) -> Space:
        """Whole numbers are choices. In a float column, only if it is one small number a step."""
        low, high, whole = self.ranges[name]
        is_float = np.dtype(dtype).kind == "f"
        countable = whole and (high - np.minimum(low, 0)).max() < limits.DISCRETE_CHOICES
        if countable and (not is_float or (not shape and 0 <= low[0] < high[0] < 256)):
            dtype = "int64" if is_float else dtype
            return Space.of(True, shape, dtype, np.minimum(low, 0), np.maximum(high, 1))
        return Space.of(False, shape, "float32", low, high)

    def suspicions(self, time_limits: bool = True) -> list[str]:
        """What is allowed, but is usually a mistake in how the data was logged."""
        found, lengths, terminated = [], self.table["length"], self.table["terminated"]
        ends = self.total("terminated")
        if self.steps >= 10 and 0.7 * self.steps < ends < self.steps:
            found.append(
                f"{self._place(terminated > 0)}: {ends} of {self.steps} steps end an episode, so "
                "the end flags look inverted. If the column is a discount, where 0 is the end, "
                "read it with --column discount=SOURCE."
            )
        if not self.ordered:
            return found
        longest = lengths == lengths.max()
        at_limit = int((longest & terminated).sum())
        if (
            time_limits
            and lengths.max() >= 10
            and not (longest & self.table["truncated"]).any()
            and at_limit >= min(3, max(2, self.episodes))
        ):
            found.append(
                f"{self._place(longest & terminated)}: {at_limit} episodes terminate after exactly "
                f"{lengths.max()} steps, and none is longer. If that is a time limit, read with "
                f"--time-limit {lengths.max()} (time_limit=), so that they count as truncated."
            )
        repeated = np.ones(self.episodes, bool)
        repeated[np.unique(self.table["fingerprint"], return_index=True)[1]] = False
        if repeated.any():
            found.append(
                f"{self._place(repeated)}: {repeated.sum()} episodes are duplicates: they repeat "
                "the id and first steps of an earlier one. All are read; leave out the files "
                "that repeat."
            )
        return found

    def _place(self, episodes: Array) -> str:
        first = int(episodes.argmax())
        return (
            f"{self.table[column_names.FILE][first].as_py()} {self.table[column_names.ROW][first]}"
        )


def _fingerprints(block: Episodes) -> Array:
    if not block.ordered:
        return np.zeros(len(block), np.uint64)
    ids = cols.fingerprint(block.ids) if block.ids.dtype.kind == "U" else block.ids
    steps = np.minimum(np.arange(_COMPARED_STEPS), block.lengths[:, None] - 1)
    keys = [
        ids,
        block.first_step,
        block.columns["agent"][block.offsets[:-1]] if "agent" in block.columns else 0,
    ]
    for name in column_names.under("obs", block.columns) + column_names.under(
        "action", block.columns
    ):
        rows = (block.offsets_for(name)[:-1, None] + steps).ravel()
        keys += list(cols.fingerprint(cols.take(block.columns[name], rows)).reshape(steps.shape).T)
    # One-step episodes may well be alike, so they count as copies only in the same row of a file.
    return mix(
        *keys, np.where(block.lengths < 2, block.columns[column_names.ROW][block.offsets[:-1]], 0)
    )
