"""`ArrayBuilder`: joins blocks of episodes without holding them twice."""

import numpy as np

from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.specs import Array


class ArrayBuilder:
    """Copies blocks end to end into arrays that are allocated once, and can be used again."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._columns: dict[str, Array] = {}
        self.clear()

    def clear(self) -> None:
        self._entries: list[Array] = []
        self.rows = 0
        self.nbytes = 0

    def append(self, block: EpisodeArrays) -> None:
        """The block's entries must lie end to end from its first row."""
        stop = self.rows + block.rows
        self._make_room(block, stop)
        for name, column in self._columns.items():
            column[self.rows : stop] = block.columns[name]
        entries = block.entries.copy()
        entries["start"] += self.rows
        self._entries.append(entries)
        self._history = block.history
        self._ordered = block.ordered
        self.rows = stop
        self.nbytes += block.nbytes

    def build(self) -> EpisodeArrays:
        """A view of what was appended, which holds until the builder is cleared."""
        columns = {name: column[: self.rows] for name, column in self._columns.items()}
        entries = np.concatenate(self._entries)
        return EpisodeArrays(columns, entries, self._history, self._ordered)

    def _make_room(self, block: EpisodeArrays, rows: int) -> None:
        if self._columns and rows <= len(next(iter(self._columns.values()))):
            return
        # Pages take memory only once they are written, so the capacity is reserved whole.
        row_bytes = sum(column[:1].nbytes for column in block.columns.values())
        size = self._capacity_bytes // row_bytes
        if size < rows:
            size = 2 * rows
        for name, column in block.columns.items():
            larger = np.empty((size, *column.shape[1:]), column.dtype)
            if self.rows:
                larger[: self.rows] = self._columns[name][: self.rows]
            self._columns[name] = larger
