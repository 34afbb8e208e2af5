"""Episodes laid out for sampling: every column has the same rows, so one index serves them all."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Array

# The index record of an episode, or of a piece of a long one. Step t is in row `start + t`.
ENTRY = np.dtype(
    [
        ("start", "i8"),
        ("length", "i4"),
        # `count` steps from step `first` may be sampled. A piece's other steps are only context.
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
    """How many steps a sample may read: before it, after it, and at its episode's end.

    Each piece of a long episode keeps that many steps besides those that it is sampled at.
    """

    before: int = 0
    after: int = 0
    ending: int = 0

    def union(self, other: "Context") -> "Context":
        return Context(*map(max, dataclasses.astuple(self), dataclasses.astuple(other)))


class Mixture(NamedTuple):
    """For a mix of datasets: the dataset that each entry is from, and their sampling shares."""

    parts: Array
    shares: tuple[float, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeArrays:
    """Columns of rows, and an `ENTRY` for each episode or piece that says which rows are its own.

    An entry has `history + length + has_final` rows.
    """

    columns: Columns
    entries: Array
    history: int = 0
    ordered: bool = True
    # Maps the entries' rows to the columns' rows, if those are scattered, as in a live buffer.
    row_map: Array | None = None
    mixture: Mixture | None = None

    @staticmethod
    def of(episodes: Episodes) -> "EpisodeArrays":
        """Lays episodes out, padding the columns of steps to the observations' rows."""
        entries = np.zeros(len(episodes), ENTRY)
        entries["start"] = episodes.obs_offsets[:-1] + episodes.history
        entries["length"] = episodes.lengths
        entries["count"] = episodes.lengths
        entries["earliest"] = -np.minimum(episodes.history, episodes.first_step)
        entries["terminated"] = episodes.terminated
        entries["has_final"] = episodes.has_final_obs
        arrays = EpisodeArrays({}, entries, episodes.history, episodes.ordered)
        step_rows = arrays.step_of_each_row() if arrays.rows > episodes.steps else slice(None)
        for name, column in episodes.columns.items():
            is_observation = column_names.root(name) == "obs"
            arrays.columns[name] = column if is_observation else cols.take(column, step_rows)
        return arrays

    @property
    def sizes(self) -> Array:
        """The number of rows in each entry."""
        return self.entries["length"].astype(np.int64) + self.entries["has_final"] + self.history

    @property
    def rows(self) -> int:
        return int(self.sizes.sum())

    @property
    def steps(self) -> int:
        """The number of steps that may be sampled."""
        return int(self.entries["count"].sum(dtype=np.int64))

    @property
    def nbytes(self) -> int:
        return cols.nbytes(self.columns) + self.entries.nbytes

    def replace(self, **changes: Any) -> "EpisodeArrays":
        return dataclasses.replace(self, **changes)

    def step_of_each_row(self) -> Array:
        """Each row's step index, `[rows]`. History and final observations get the nearest step."""
        lengths = self.entries["length"]
        sizes = self.sizes
        t = cols.ranges(np.full(len(sizes), -self.history), sizes)
        nearest_t = np.clip(t, 0, np.repeat(lengths - 1, sizes))
        steps_before = np.repeat(cols.offsets_of(lengths)[:-1], sizes)
        return np.asarray(nearest_t + steps_before)

    def _with_rows(self, rows: Array | slice) -> "EpisodeArrays":
        """Keeps only `rows`, which are the entries' rows in order. Changes `entries` in place."""
        self._lay_entries_end_to_end()
        return self.replace(columns=cols.take_all(self.columns, rows))

    def _lay_entries_end_to_end(self) -> None:
        self.entries["start"] = cols.offsets_of(self.sizes)[:-1] + self.history

    @staticmethod
    def concat(parts: Sequence["EpisodeArrays"]) -> "EpisodeArrays":
        joined = parts[0].replace(
            columns=cols.concat_all([part.columns for part in parts]),
            entries=np.concatenate([part.entries for part in parts]),
        )
        joined._lay_entries_end_to_end()
        return joined

    def cut(self, rows: int, context: Context) -> Iterator["EpisodeArrays"]:
        """Blocks of about `rows` rows. A longer episode becomes pieces that keep their context.

        The entries must lie end to end from the first row.
        """
        sizes = self.sizes
        if sizes.sum() <= rows:
            yield self
            return
        offsets = cols.offsets_of(sizes)
        starts_block = np.diff(offsets[:-1] // rows, prepend=-1) > 0
        is_long = self.entries["length"] > rows
        follows_long = np.roll(is_long, 1)
        starts = np.flatnonzero(starts_block | is_long | follows_long)
        stops = [*starts[1:], len(sizes)]
        for start, stop in zip(starts, stops, strict=True):
            if is_long[start]:
                for first in range(0, self.entries["length"][start], rows):
                    yield self._piece(int(start), first, rows, context)
            else:
                block = self.replace(entries=self.entries[start:stop].copy())
                yield block._with_rows(slice(offsets[start], offsets[stop]))

    def _piece(self, index: int, first: int, count: int, context: Context) -> "EpisodeArrays":
        """Up to `count` steps of an entry from `first`, their context, and the episode's ending."""
        entry = self.entries[index : index + 1].copy()
        start = int(entry["start"][0])
        length = int(entry["length"][0])
        count = min(count, length - first)
        # A short last piece must still hold all of the episode's ending.
        begin = max(0, min(first - context.before, length - context.ending))
        end = min(length, first + count + context.after + 1)
        ending = np.arange(max(end, length - context.ending), length + entry["has_final"][0])
        steps = np.concatenate([np.arange(begin - self.history, end), ending])
        entry["length"] = len(steps) - self.history - entry["has_final"]
        entry["first"] = first - begin
        entry["count"] = count
        return self.replace(entries=entry)._with_rows(start + steps)


def computable(dtype: Any) -> np.dtype[Any]:
    """The type that a stored column has in a batch."""
    stored = np.dtype(dtype)
    if stored.kind == "f":
        return np.dtype(np.float32)
    if stored.kind == "u" and stored.itemsize > 1:
        return np.dtype(np.int64)
    return stored
