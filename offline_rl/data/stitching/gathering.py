"""Gathers the rows of step tables into episodes, holding only those not yet complete."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column, Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.blocks import IS_FINAL
from offline_rl.data.options import ReadOptions
from offline_rl.data.stitching.indexing import TableReader
from offline_rl.data.stitching.shaping import STRUCTURE, Shaper

# Each row's episode, and its position in that.
EPISODE_NUMBER = "@episode"
POSITION = "@position"


@dataclasses.dataclass(frozen=True)
class TaggedSlice:
    """A slice, with the episode and the position of each of its segments."""

    name: str
    read_blocks: TableReader
    # Of `STRETCH`, in the order of the slice's rows.
    stretches: Array
    episode: Array
    position: Array
    # The columns that all the data has, with no rows, in the types that hold every block's values.
    schema: Columns

    @property
    def rows(self) -> int:
        return int(self.stretches["length"].sum(dtype=np.int64))

    def read(self, options: ReadOptions) -> Iterator[Columns]:
        offsets = cols.offsets_of(self.stretches["length"])
        start = 0
        for block in self.read_blocks(options):
            if not isinstance(block, dict):
                continue
            stop = start + len(block[column_names.ROW])
            if stop > offsets[-1]:
                raise self._changed()
            yield self._conformed(block, options) | self._tags(offsets, start, stop)
            start = stop
        if start != offsets[-1]:
            raise self._changed()

    def _changed(self) -> DataError:
        return DataError(f"{self.name} changed while it was being read. Read it again.")

    def _tags(self, offsets: Array, start: int, stop: int) -> Columns:
        first = int(np.searchsorted(offsets, start, "right")) - 1
        end = int(np.searchsorted(offsets, stop, "left"))
        counts = np.diff(offsets[first : end + 1].clip(start, stop))
        stretches = self.stretches[first:end]
        shift = self.position[stretches["segment"]] + stretches["position"] - offsets[first:end]
        return {
            EPISODE_NUMBER: np.repeat(self.episode[stretches["segment"]], counts),
            POSITION: np.repeat(shift, counts) + np.arange(start, stop),
        }

    def _conformed(self, block: Columns, options: ReadOptions) -> Columns:
        """The wanted columns, in the schema's types."""
        unread = set(map(column_names.root, filter(options.wants, self.read_blocks.unread)))
        steps = {name: block[name] for name in block if column_names.root(name) in unread}
        for name, empty in self.schema.items():
            is_needed = column_names.root(name) in STRUCTURE or name.startswith("@")
            if not (is_needed or options.wants(name)):
                continue
            if name in block:
                is_numbers = isinstance(empty, np.ndarray) and empty.dtype.kind != "U"
                column = block[name]
                steps[name] = column.astype(empty.dtype, copy=False) if is_numbers else column
            elif block[IS_FINAL].all():
                steps[name] = _filler(empty, len(block[IS_FINAL]))
        return steps


def _filler(empty: Column, rows: int) -> Column:
    """Zeros or nulls, for a column that a block of nothing but final observations lacks."""
    if isinstance(empty, np.ndarray):
        return np.zeros((rows, *empty.shape[1:]), empty.dtype)
    return pa.nulls(rows, empty.type)


@dataclasses.dataclass(frozen=True)
class EpisodeGatherer:
    """Reads slices, and yields the consecutive episodes from number `first` on, in order.

    `episodes` has a record of the dtype `EPISODE` for each.
    """

    slices: Sequence[TaggedSlice]
    first: int
    episodes: Array
    shaper: Shaper

    def __call__(self, options: ReadOptions) -> Iterator[Episodes]:
        lengths = self.episodes["rows"]
        rows_before = cols.offsets_of(lengths)
        missing = lengths.copy()
        held: list[Columns] = []
        held_rows = 0
        # The episodes before `given` have been yielded, and those before `complete` can be.
        given = 0
        complete = 0
        for steps in self._own_rows(options):
            numbers = steps[EPISODE_NUMBER] - self.first
            lowest = numbers.min()
            counts = np.bincount(numbers - lowest)
            missing[lowest : lowest + len(counts)] -= counts
            held.append(steps)
            held_rows += len(numbers)
            waiting = missing[complete:] > 0
            complete += int(waiting.argmax()) if waiting.any() else len(waiting)
            ready_rows = int(rows_before[complete] - rows_before[given])
            # Yielding only once half of the held rows are ready keeps the total copying linear.
            if ready_rows and 2 * ready_rows >= held_rows:
                ready, rest = _split(cols.concat_all(held), self.first + complete, ready_rows)
                yield self.finish(ready, given, complete)
                held = [rest]
                held_rows -= ready_rows
                given = complete
            if given == len(lengths):
                return

    def finish(self, steps: Columns, start: int, stop: int) -> Episodes:
        """Episodes `start` to `stop` of this range, from all of their rows in any order."""
        episodes = self.episodes[start:stop]
        offsets = cols.offsets_of(episodes["rows"])
        steps = dict(steps)
        target = offsets[steps.pop(EPISODE_NUMBER) - (self.first + start)] + steps.pop(POSITION)
        if (np.diff(target) != 1).any():
            source = np.empty_like(target)
            source[target] = np.arange(len(target))
            steps = cols.take_all(steps, source)
        return self.shaper(steps, episodes)

    def _own_rows(self, options: ReadOptions) -> Iterator[Columns]:
        for tagged in self.slices:
            for steps in tagged.read(options):
                numbers = steps[EPISODE_NUMBER]
                is_own = (numbers >= self.first) & (numbers < self.first + len(self.episodes))
                if is_own.all():
                    yield steps
                elif is_own.any():
                    yield cols.take_all(steps, np.flatnonzero(is_own))


def _split(steps: Columns, episode: int, count: int) -> tuple[Columns, Columns]:
    """The `count` rows of the episodes before this one, and the others."""
    is_earlier = steps[EPISODE_NUMBER] < episode
    earlier = slice(0, count) if is_earlier[:count].all() else np.flatnonzero(is_earlier)
    return cols.take_all(steps, earlier), cols.take_all(steps, np.flatnonzero(~is_earlier))
