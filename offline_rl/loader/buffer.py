"""`EpisodeBuffer`: a bounded pool of episodes."""

import collections
import dataclasses

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episode_arrays import ENTRY, EpisodeArrays, computable
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.core.errors import UserError, require_positive
from offline_rl.core.limits import parse_size
from offline_rl.core.specs import Array
from offline_rl.data.schema import CORE_COLUMNS

_ROW_NUMBER = np.uint32


@dataclasses.dataclass
class _EpisodeInfo:
    """An episode's bookkeeping, besides its `ENTRY`."""

    id: int | str
    # The step that a piece must start at to continue it.
    next_step: int
    # How many positions of the row map are reserved for it, from its entry's `start`.
    reserved: int = 0


class EpisodeBuffer:
    """Holds the newest episodes that fit its capacity. Sample from it with `batches`.

    Args:
        steps: The capacity in steps.
        bytes: The capacity in bytes, as a number or like `"500MB"`.
    """

    # A step is written once, into any free row of the columns. The row map lists each episode's
    # rows in order, so an episode can grow, or leave, without moving any other.

    def __init__(self, *, steps: int | None = None, bytes: int | str | None = None) -> None:
        require_positive(steps=steps)
        if steps is None and bytes is None:
            raise UserError("Give the buffer a capacity: steps=100_000, or bytes='500MB'.")
        self._max_steps = steps
        self._max_bytes = None if bytes is None else parse_size(bytes)
        self._columns: dict[str, Array] = {}
        # By top-level name: the columns that no episode may lack, since some loader reads them.
        self._needed = set(CORE_COLUMNS)
        self._has_held_any = False
        self.clear()

    def __len__(self) -> int:
        """The number of steps held."""
        return self._steps

    @property
    def nbytes(self) -> int:
        return self._rows * self._row_bytes

    def clear(self) -> None:
        self._steps = 0
        self._rows = 0
        # An episode keeps one slot of `_entries` while it is held. `_held` has the oldest first.
        self._entries = np.zeros(0, ENTRY)
        self._free_slots: list[int] = []
        self._held: collections.OrderedDict[int, _EpisodeInfo] = collections.OrderedDict()
        self._unfinished_slots: dict[int | str, int] = {}
        self._row_map = np.zeros(0, _ROW_NUMBER)
        self._row_map_end = 0
        self._free_rows: list[Array] = []
        self._rows_ever_used = 0
        self._view: EpisodeArrays | None = None

    def add(self, episode: Episode) -> None:
        """Adds an episode, or a piece of one, and evicts the oldest episodes to make room.

        A piece continues the unfinished episode that has its `id` and ends at its `first_step`.
        """
        piece = EpisodeArrays.of(Episodes.from_episode(episode))
        columns = {name: rows for name, rows in piece.columns.items() if rows.dtype.kind in "biuf"}
        columns = self._checked_columns(columns)
        slot = self._slot_continued_by(episode)
        earlier_steps = 0 if slot is None else int(self._entries["length"][slot])
        if not self._fits(earlier_steps + piece.steps, earlier_steps + piece.rows):
            raise UserError(
                f"An episode of {earlier_steps + piece.steps} steps is larger than the whole "
                "buffer. Raise its capacity."
            )

        self._has_held_any = True
        self._view = None
        if slot is None:
            slot = self._new_slot(episode)
        else:
            self._reopen(slot)
        while not self._fits(self._steps + piece.steps, self._rows + piece.rows):
            self._evict_oldest()
        finished = bool(episode.terminated or episode.truncated)
        self._append(slot, piece.replace(columns=columns), finished)
        self._held[slot].next_step = episode.first_step + piece.steps
        if finished:
            self._unfinished_slots.pop(episode.id, None)
        else:
            self._unfinished_slots[episode.id] = slot

    @property
    def _arrays(self) -> EpisodeArrays:
        """A view of what is held. It is valid until the buffer changes."""
        if self._view is None:
            entries = self._entries.take(np.flatnonzero(self._entries["count"]))
            self._view = EpisodeArrays(dict(self._columns), entries, row_map=self._row_map)
        return self._view

    def _copy(self) -> EpisodeArrays:
        """A copy of the episodes, oldest first and end to end."""
        entries = self._entries.take(np.fromiter(self._held, np.int64))
        sizes = _rows_of(entries)
        rows = self._row_map[cols.ranges(entries["start"], sizes)]
        entries["start"] = cols.offsets_of(sizes)[:-1]
        return EpisodeArrays(cols.take_all(self._columns, rows), entries)

    @property
    def _row_bytes(self) -> int:
        return sum(column[:1].nbytes for column in self._columns.values())

    def _checked_columns(self, given: dict[str, Array]) -> dict[str, Array]:
        """The first episode decides the columns. An extra is kept while every episode has it."""
        if not self._has_held_any:
            self._columns = {}
            for name, column in given.items():
                dtype = np.float32 if name == "reward" else computable(column.dtype)
                self._columns[name] = np.empty((1, *column.shape[1:]), dtype)
        in_some = self._columns.keys() ^ given.keys()
        unshared = {name for name in in_some if column_names.root(name) not in self._needed}
        for name in {**self._columns, **given}.keys() - unshared:
            held = self._columns.get(name)
            new = given.get(name)
            if held is None or new is None or not _can_hold(held, new):
                raise UserError(
                    f"'{name}' is {_describe(new)} in this episode, but {_describe(held)} in the "
                    "buffer."
                )
        self._columns = {name: rows for name, rows in self._columns.items() if name not in unshared}
        return {name: given[name] for name in self._columns}

    def _fits(self, steps: int, rows: int) -> bool:
        if self._max_steps is not None and steps > self._max_steps:
            return False
        return self._max_bytes is None or rows * self._row_bytes <= self._max_bytes

    def _slot_continued_by(self, episode: Episode) -> int | None:
        slot = self._unfinished_slots.get(episode.id)
        if slot is not None and self._held[slot].next_step == episode.first_step:
            return slot
        return None

    def _new_slot(self, episode: Episode) -> int:
        if not self._free_slots:
            count = len(self._entries)
            self._entries = np.concatenate([self._entries, np.zeros(count + 1, ENTRY)])
            self._free_slots = list(reversed(range(count, len(self._entries))))
        slot = self._free_slots.pop()
        self._held[slot] = _EpisodeInfo(episode.id, episode.first_step)
        return slot

    def _reopen(self, slot: int) -> None:
        """Makes the episode the newest, and drops its last observation, which the piece repeats."""
        self._held.move_to_end(slot)
        entry = self._entries[slot]
        if entry["has_final"]:
            self._release_rows(entry["start"] + entry["length"], 1)
            entry["has_final"] = False

    def _evict_oldest(self) -> None:
        slot, held = self._held.popitem(last=False)
        entry = self._entries[slot]
        self._release_rows(entry["start"], int(_rows_of(entry)))
        self._steps -= int(entry["length"])
        self._entries[slot] = 0
        self._free_slots.append(slot)
        if self._unfinished_slots.get(held.id) == slot:
            del self._unfinished_slots[held.id]

    def _append(self, slot: int, piece: EpisodeArrays, finished: bool) -> None:
        entry = self._entries[slot]
        needed = int(entry["length"]) + piece.rows
        if needed > self._held[slot].reserved:
            # Doubling keeps the moves of a growing episode's row numbers linear in its length.
            self._reserve(slot, needed if finished else 2 * needed)
        rows = self._claim_rows(piece.rows)
        for name, column in self._columns.items():
            column[rows] = piece.columns[name]
        end = entry["start"] + entry["length"]
        self._row_map[end : end + len(rows)] = rows
        entry["length"] += piece.steps
        entry["count"] = entry["length"]
        entry["terminated"] = piece.entries["terminated"][0]
        entry["has_final"] = piece.entries["has_final"][0]
        self._steps += piece.steps

    def _reserve(self, slot: int, places: int) -> None:
        """Moves the episode's row numbers to the end of the row map, with this much room."""
        if self._row_map_end + places > len(self._row_map):
            self._compact_row_map(places)
        entry = self._entries[slot]
        rows = self._row_map[entry["start"] :][: entry["length"]]
        self._row_map[self._row_map_end :][: len(rows)] = rows
        entry["start"] = self._row_map_end
        self._held[slot].reserved = places
        self._row_map_end += places

    def _compact_row_map(self, extra_places: int) -> None:
        """Closes the gaps that evicted and moved episodes left, and adds as much room again."""
        slots = np.fromiter(self._held, np.int64)
        reserved = np.array([held.reserved for held in self._held.values()])
        kept = self._row_map[cols.ranges(self._entries["start"][slots], reserved)]
        self._row_map = np.zeros(2 * (len(kept) + extra_places), _ROW_NUMBER)
        self._row_map[: len(kept)] = kept
        self._row_map_end = len(kept)
        self._entries["start"][slots] = cols.offsets_of(reserved)[:-1]

    def _release_rows(self, place: int, count: int) -> None:
        self._free_rows.append(self._row_map[place : place + count].copy())
        self._rows -= count

    def _claim_rows(self, count: int) -> Array:
        """Allocates `count` rows of the columns and returns their indices, reusing freed ones."""
        self._rows += count
        claimed = []
        while count and self._free_rows:
            rows = self._free_rows.pop()
            if len(rows) > count:
                self._free_rows.append(rows[count:])
            claimed.append(rows[:count])
            count -= len(claimed[-1])
        first_new = self._rows_ever_used
        self._grow_columns(first_new + count)
        self._rows_ever_used += count
        return np.concatenate([*claimed, np.arange(first_new, first_new + count)])

    def _grow_columns(self, rows: int) -> None:
        if rows <= len(next(iter(self._columns.values()))):
            return
        size = 2 * rows
        if self._max_bytes is not None:
            most = self._max_bytes // self._row_bytes
            # Pages take memory only once written, so a capacity in bytes is reserved whole.
            size = min(size, most) if self._max_steps else most
        used = self._rows_ever_used
        for name, column in self._columns.items():
            larger = np.empty((size, *column.shape[1:]), column.dtype)
            larger[:used] = column[:used]
            self._columns[name] = larger


def _rows_of(entries: Array) -> Array:
    return np.asarray(entries["length"] + entries["has_final"])


def _describe(column: Array | None) -> str:
    return "absent" if column is None else str(cols.spec_of(column))


def _can_hold(held: Array, given: Array) -> bool:
    keeps_values = held.dtype.kind == "f" or np.can_cast(computable(given.dtype), held.dtype)
    return held.shape[1:] == given.shape[1:] and keeps_values
