"""`EpisodeBuffer`: a bounded pool of episodes."""

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.episode_arrays import ENTRY, EpisodeArrays, computable
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.core.errors import UserError, require_positive
from offline_rl.core.limits import parse_size
from offline_rl.core.specs import Array


class EpisodeBuffer:
    """Holds the newest episodes that fit its capacity. Sample from it with `batches`.

    Args:
        steps: The capacity in steps.
        bytes: The capacity in bytes, as a number or like `"500MB"`.
    """

    def __init__(self, *, steps: int | None = None, bytes: int | str | None = None) -> None:
        require_positive(steps=steps)
        if steps is None and bytes is None:
            raise UserError("Give the buffer a capacity: steps=100_000, or bytes='500MB'.")
        self._max_steps = steps
        self._max_bytes = None if bytes is None else parse_size(bytes)
        self._columns: dict[str, Array] = {}
        self._entries = np.zeros(16, ENTRY)
        self._history, self._ordered = 0, True
        self.clear()

    def __len__(self) -> int:
        """The number of steps held."""
        return self._steps

    @property
    def nbytes(self) -> int:
        return self._rows * self._row_bytes

    def clear(self) -> None:
        # Entries are numbered as they come. `_entries[0]` is number `_base`.
        self._base = self._oldest = self._next = 0
        self._steps = self._rows = self._next_row = 0
        # For each unfinished episode, by id: its entry's number, and the step that comes next.
        self._unfinished: dict[int | str, tuple[int, int]] = {}
        self._view: EpisodeArrays | None = None

    def add(self, episode: Episode) -> None:
        """Adds an episode, or a chunk of one, and evicts the oldest episodes to make room.

        A chunk continues the unfinished episode that has its `id` and ends at its `first_step`.
        """
        new = EpisodeArrays.of(Episodes.from_episode(episode))
        new = new.replace(columns={n: c for n, c in new.columns.items() if c.dtype.kind in "biuf"})
        self._check(new)
        number, next_step = self._unfinished.get(episode.id, (-1, -1))
        if number >= self._oldest and next_step == episode.first_step:
            self._continue(number, new)
        else:
            self._extend(new)
            number = self._next - 1
        self._unfinished.pop(episode.id, None)
        if not (episode.terminated or episode.truncated):
            self._unfinished[episode.id] = self._next - 1, episode.first_step + len(episode)
        while self._unfinished and next(iter(self._unfinished.values()))[0] < self._oldest:
            del self._unfinished[next(iter(self._unfinished))]

    @property
    def _store(self) -> EpisodeArrays:
        """What is held. It is valid until the buffer changes."""
        if self._view is None:
            entries = self._entries[self._oldest - self._base : self._next - self._base]
            self._view = EpisodeArrays(dict(self._columns), entries, self._history, self._ordered)
        return self._view

    @property
    def _row_bytes(self) -> int:
        return sum(column[:1].nbytes for column in self._columns.values())

    @property
    def _allocated(self) -> int:
        return len(next(iter(self._columns.values())))

    def _check(self, new: EpisodeArrays) -> None:
        if not self._columns:
            self._history, self._ordered = new.history, new.ordered
            for name, column in new.columns.items():
                dtype = np.float32 if name == "reward" else computable(column.dtype)
                self._columns[name] = np.empty((1, *column.shape[1:]), dtype)
        for name in {*self._columns, *new.columns}:
            held, given = self._columns.get(name), new.columns.get(name)
            if held is None or given is None or not _can_hold(held, given):
                found, wanted = ("absent" if c is None else cols.spec_of(c) for c in (given, held))
                raise UserError(f"'{name}' is {found} in this episode, but {wanted} in the buffer.")

    def _fits(self, steps: int, rows: int) -> bool:
        return steps <= (self._max_steps or steps) and (
            self._max_bytes is None or rows * self._row_bytes <= self._max_bytes
        )

    def _require_room(self, steps: int, rows: int) -> None:
        if not self._fits(steps, rows):
            raise UserError(
                f"An episode of {steps} steps is larger than the whole buffer. Raise its capacity."
            )

    def _continue(self, number: int, chunk: EpisodeArrays) -> None:
        """Takes the entries from `number` on off the end, and puts them back with that one last."""
        tail = self._store.select(slice(number - self._oldest, None))
        earlier, others = tail.select(slice(0, 1)), tail.select(slice(1, None))
        length = int(earlier.entries["length"][0])
        self._require_room(length + chunk.steps, length + chunk.rows)
        whole = chunk.replace(
            columns=cols.concat_all([cols.take_all(earlier.columns, slice(length)), chunk.columns])
        )
        whole.entries["length"] = whole.entries["count"] = length + chunk.steps
        self._next, self._next_row = number, (self._next_row - tail.rows) % self._allocated
        self._steps, self._rows = self._steps - tail.steps, self._rows - tail.rows
        self._unfinished = {
            i: (n - (n > number), step) for i, (n, step) in self._unfinished.items()
        }
        self._extend(others)
        self._extend(whole)

    def _extend(self, new: EpisodeArrays) -> None:
        self._check(new)
        steps, rows, count = new.steps, new.rows, len(new.entries)
        self._require_room(steps, rows)
        while not self._fits(self._steps + steps, self._rows + rows):
            oldest = self._entries[self._oldest - self._base]
            self._steps -= int(oldest["count"])
            self._rows -= int(oldest["length"]) + int(oldest["has_final"]) + self._history
            self._oldest += 1
        self._view = None
        if self._rows + rows > self._allocated:
            self._grow(self._rows + rows)
        if self._next - self._base + count > len(self._entries):
            live = self._store.entries
            self._entries = np.concatenate([live, np.zeros(len(live) + count, ENTRY)])
            self._base = self._oldest
        added = self._entries[self._next - self._base :][:count]
        added[:] = new.entries
        added["start"] = (added["start"] + self._next_row) % self._allocated
        before_wrap = min(rows, self._allocated - self._next_row)
        for name, column in self._columns.items():
            column[self._next_row :][:before_wrap] = new.columns[name][:before_wrap]
            column[: rows - before_wrap] = new.columns[name][before_wrap:]
        self._next, self._next_row = self._next + count, (self._next_row + rows) % self._allocated
        self._steps, self._rows = self._steps + steps, self._rows + rows
        self._view = None

    def _grow(self, rows: int) -> None:
        # Pages take memory only once they are written, so a capacity in bytes is reserved whole.
        size = 2 * rows if self._max_steps else int(self._max_bytes or 0) // self._row_bytes
        size = min(size, (self._max_bytes or size * self._row_bytes) // self._row_bytes)
        held = self._store.select(slice(None))
        for name, column in held.columns.items():
            self._columns[name] = np.empty((size, *column.shape[1:]), column.dtype)
            self._columns[name][: self._rows] = column
        self._store.entries[:] = held.entries
        self._next_row, self._view = self._rows, None


def _can_hold(held: Array, given: Array) -> bool:
    keeps_values = held.dtype.kind == "f" or np.can_cast(computable(given.dtype), held.dtype)
    return held.shape[1:] == given.shape[1:] and keeps_values
