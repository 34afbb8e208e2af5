"""Gathers the rows of step tables into episodes, holding only those not yet complete."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import skipping
from offline_rl.data.blocks import HAS_NEXT, FileSlice, merge_small
from offline_rl.data.options import ReadOptions

EPISODE, POSITION = "@episode", "@position"
_STRUCTURE = (
    *("next_obs", "terminated", "truncated", "episode_id", "t", "policy"),
    *(HAS_NEXT, EPISODE, POSITION),
)


@dataclasses.dataclass(frozen=True)
class TaggedSlice:
    """A piece, with the episode and the position in it of each of its runs of rows."""

    piece: FileSlice
    offsets: Array
    episode: Array
    position: Array
    # The columns that all the data has, empty, with the types that hold every block's values.
    schema: Columns

    def read(self, options: ReadOptions) -> Iterator[Columns]:
        done = 0
        for block in merge_small(skipping(self.piece.read(options), options), options.block_bytes):
            if not isinstance(block, dict):
                continue
            rows = np.arange(done, done := done + len(block[column_names.ROW]))
            if done > self.offsets[-1]:
                break
            run = np.searchsorted(self.offsets, rows, "right") - 1
            steps = {
                EPISODE: self.episode[run],
                POSITION: self.position[run] + rows - self.offsets[run],
            }
            for name, empty in self.schema.items():
                if name in block and (
                    column_names.root(name) in _STRUCTURE or name[0] == "@" or options.wants(name)
                ):
                    is_numbers = isinstance(empty, np.ndarray) and empty.dtype.kind != "U"
                    steps[name] = (
                        block[name].astype(empty.dtype, copy=False) if is_numbers else block[name]
                    )
            yield steps
        if done != self.offsets[-1]:
            raise DataError(f"{self.piece.name} changed while it was being read. Read it again.")


@dataclasses.dataclass(frozen=True)
class EpisodeGatherer:
    """A range of consecutive episodes, and the pieces that hold their rows."""

    pieces: Sequence[TaggedSlice]
    first: int
    lengths: Array
    first_step: Array
    ordered: bool

    def __call__(self, options: ReadOptions) -> Iterator[Episodes]:
        missing = self.lengths.copy()
        pending: list[Columns] = []
        pending_rows, done = 0, 0
        for steps in (steps for piece in self.pieces for steps in piece.read(options)):
            own = steps[EPISODE] - self.first
            if not (mine := (own >= 0) & (own < len(missing))).all():
                steps, own = cols.take_all(steps, np.flatnonzero(mine)), own[mine]
            pending.append(steps)
            pending_rows += len(own)
            np.subtract.at(missing, own, 1)
            waiting = missing[done:] > 0
            complete = done + (int(waiting.argmax()) if waiting.any() else len(waiting))
            ready_rows = int(self.lengths[done:complete].sum())
            # Waiting until half of the rows can go keeps the copying linear.
            if ready_rows and 2 * ready_rows >= pending_rows:
                held = cols.concat_all(pending)
                ready = held[EPISODE] < self.first + complete
                leading = ready[:ready_rows].all()
                rows = slice(0, ready_rows) if leading else np.flatnonzero(ready)
                yield self.finish(cols.take_all(held, rows), done, complete)
                pending = [cols.take_all(held, np.flatnonzero(~ready))]
                pending_rows, done = pending_rows - ready_rows, complete
            if done == len(missing):
                return

    def finish(self, steps: Columns, start: int, stop: int) -> Episodes:
        """Episodes `start` to `stop` of this range, from all of their rows in any order."""
        lengths, first_step = self.lengths[start:stop], self.first_step[start:stop]
        offsets = cols.offsets_of(lengths)
        target = offsets[steps[EPISODE] - self.first - start] + steps[POSITION]
        if (np.diff(target) != 1).any():
            source = np.empty_like(target)
            source[target] = np.arange(len(target))
            steps = cols.take_all(steps, source)
        if not self.ordered:
            lengths, first_step = np.ones_like(target), np.zeros_like(target)
            offsets = cols.offsets_of(lengths)
        last = offsets[1:] - 1
        has_final = steps[HAS_NEXT][last]
        columns = {n: c for n, c in steps.items() if column_names.root(n) not in _STRUCTURE}
        if "agent" in columns and columns["agent"].dtype.kind == "U":
            del columns["agent"]
        if has_final.any():
            count, finals = len(target), last[has_final]
            rows = np.insert(np.arange(count), finals + 1, count + np.arange(len(finals)))
            for name in column_names.under("obs", steps):
                following = cols.take(steps[f"next_{name}"], finals)
                columns[name] = cols.take(cols.concat([steps[name], following]), rows)
        ids = steps["episode_id" if "episode_id" in steps else EPISODE][last]
        ends = steps["terminated"][last], steps["truncated"][last]
        return Episodes(columns, lengths, ids, first_step, *ends, has_final, ordered=self.ordered)
