"""Episodes laid out for sampling: every column has the same rows, so one index serves them all."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Array

# An episode, or a chunk of a long one. Steps count from `start`.
ENTRY = np.dtype(
    [
        ("start", "i8"),
        ("length", "i4"),
        # The steps that may be sampled. In a chunk, the others are there as context.
        ("first", "i4"),
        ("count", "i4"),
        # The earliest step whose observation is stored: below 0 where a fragment has a history.
        ("earliest", "i2"),
        ("terminated", "?"),
        ("has_final", "?"),
    ]
)


@dataclasses.dataclass(frozen=True)
class Context:
    """How many steps a sample may look at: before it, after it, and at its episode's end."""

    before: int = 0
    after: int = 0
    ending: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeArrays:
    """An entry has `history + length + has_final` rows, which wrap around at the columns' end."""

    columns: Columns
    entries: Array
    history: int = 0
    ordered: bool = True

    @staticmethod
    def of(episodes: Episodes) -> "EpisodeArrays":
        entries = np.zeros(len(episodes), ENTRY)
        entries["start"] = episodes.obs_offsets[:-1] + episodes.history
        entries["length"] = entries["count"] = episodes.lengths
        entries["earliest"] = -np.minimum(episodes.history, episodes.first_step)
        entries["terminated"], entries["has_final"] = episodes.terminated, episodes.has_final_obs
        arrays = EpisodeArrays({}, entries, episodes.history, episodes.ordered)
        step_rows = arrays.step_of_each_row() if arrays.rows > episodes.steps else slice(None)
        for name, column in episodes.columns.items():
            arrays.columns[name] = (
                column if column_names.root(name) == "obs" else cols.take(column, step_rows)
            )
        return arrays

    @property
    def sizes(self) -> Array:
        return self.entries["length"].astype(np.int64) + self.entries["has_final"] + self.history

    @property
    def rows(self) -> int:
        return int(self.sizes.sum())

    @property
    def steps(self) -> int:
        return int(self.entries["count"].sum(dtype=np.int64))

    @property
    def nbytes(self) -> int:
        return cols.nbytes(self.columns) + self.entries.nbytes

    def replace(self, **changes: Any) -> "EpisodeArrays":
        return dataclasses.replace(self, **changes)

    def step_of_each_row(self) -> Array:
        """Numbers the steps end to end. Rows that hold only an observation get the nearest step."""
        lengths, sizes = self.entries["length"], self.sizes
        t = cols.ranges(np.full(len(sizes), -self.history), sizes)
        before = np.repeat(cols.offsets_of(lengths)[:-1], sizes)
        return np.asarray(np.clip(t, 0, np.repeat(lengths - 1, sizes)) + before)

    def select(self, chosen: Array | slice) -> "EpisodeArrays":
        part = self.replace(entries=self.entries[chosen].copy())
        rows = cols.ranges(part.entries["start"] - self.history, part.sizes)
        return part._holding(rows % max(1, len(next(iter(self.columns.values())))))

    def _holding(self, rows: Array | slice) -> "EpisodeArrays":
        self.entries["start"] = cols.offsets_of(self.sizes)[:-1] + self.history
        return self.replace(columns=cols.take_all(self.columns, rows))

    @staticmethod
    def concat(stores: Sequence["EpisodeArrays"]) -> "EpisodeArrays":
        joined = stores[0].replace(
            columns=cols.concat_all([arrays.columns for arrays in stores]),
            entries=np.concatenate([arrays.entries for arrays in stores]),
        )
        joined.entries["start"] = cols.offsets_of(joined.sizes)[:-1] + joined.history
        return joined

    def cut(self, rows: int, context: Context) -> Iterator["EpisodeArrays"]:
        """Pieces of about `rows` rows. A longer episode becomes chunks that keep their context.

        The entries must lie end to end from the first row.
        """
        sizes = self.sizes
        if sizes.sum() <= rows:
            yield self
            return
        long = self.entries["length"] > rows
        offsets = cols.offsets_of(sizes)
        starts = np.diff(offsets[:-1] // rows, prepend=-1) > 0
        bounds = np.flatnonzero(starts | long | np.roll(long, 1))
        for start, stop in zip(bounds, [*bounds[1:], len(sizes)], strict=True):
            if not long[start]:
                piece = self.replace(entries=self.entries[start:stop].copy())
                yield piece._holding(slice(offsets[start], offsets[stop]))
                continue
            for first in range(0, self.entries["length"][start], rows):
                yield self._chunk(int(start), first, rows, context)

    def _chunk(self, index: int, first: int, count: int, context: Context) -> "EpisodeArrays":
        """Some steps with their context, and then the episode's real ending."""
        entry = self.entries[index : index + 1].copy()
        start, length = int(entry["start"][0]), int(entry["length"][0])
        begin, count = max(0, first - context.before), min(count, length - first)
        end = min(length, first + count + context.after + 1)
        ending = np.arange(max(end, length - context.ending), length + entry["has_final"][0])
        steps = np.concatenate([np.arange(begin - self.history, end), ending])
        entry["length"] = len(steps) - self.history - entry["has_final"]
        entry["first"], entry["count"] = first - begin, count
        return self.replace(entries=entry)._holding(start + steps)


def computable(dtype: Any) -> np.dtype[Any]:
    """The type that a stored column has in a batch."""
    kind = np.dtype(dtype)
    if kind.kind == "f":
        return np.dtype(np.float32)
    return np.dtype(np.int64) if kind.kind == "u" and kind.itemsize > 1 else kind
