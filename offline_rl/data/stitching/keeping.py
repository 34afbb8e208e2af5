"""Keeps the blocks that indexing parsed, in memory or on disk, so that files are read once."""

import contextlib
import dataclasses
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path

from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.memory import Budget
from offline_rl.data.prepared import cache
from offline_rl.execution.ray_transport import CompactPickler

_MOST_IN_MEMORY = 256 * 2**20
_SHARE_OF_BUDGET = 0.25
_ROOM_ASKED_AT_ONCE = 2**26
_NO_ROOM = Budget(0)


class BlockFiles:
    """Numbered files of blocks, in a temporary entry of the cache."""

    def __init__(self, description: str) -> None:
        self._entry = cache.entry(None, description)
        with cache.writing():
            # They are pickles, so only this user may write there.
            self._folder = Path(tempfile.mkdtemp(dir=self._entry.path))
        self._room = 0

    def append(self, number: int, block: Columns) -> None:
        nbytes = cols.nbytes(block)
        if nbytes > self._room:
            self._room = max(nbytes, min(_ROOM_ASKED_AT_ONCE, cache.limit() // 16))
            cache.make_room(self._room, self._entry)
        self._room -= nbytes
        with cache.writing(), (self._folder / str(number)).open("ab") as stream:
            CompactPickler(stream, protocol=5).dump(block)

    def read(self, number: int) -> Iterator[Columns]:
        with (self._folder / str(number)).open("rb") as stream:
            while stream.peek(1):
                yield pickle.load(stream)


@dataclasses.dataclass
class KeptBlocks:
    """One slice's blocks: first those in memory, and then those in a file."""

    in_memory: list[Columns] = dataclasses.field(default_factory=list)
    files: BlockFiles | None = None
    number: int = 0

    def __iter__(self) -> Iterator[Columns]:
        yield from self.in_memory
        if self.files is not None:
            yield from self.files.read(self.number)


class BlockKeeper:
    """Stores each slice's blocks in turn. A slice that does not fit is read again later."""

    def __init__(self, budget: Budget = _NO_ROOM, in_process: bool = True) -> None:
        share = min(_MOST_IN_MEMORY, int(_SHARE_OF_BUDGET * budget.nbytes))
        # Tasks in other processes cannot use this one's memory.
        self._memory_bytes = share if in_process else 0
        self._may_spill = budget.may_spill
        self.clear()

    def clear(self) -> None:
        self._memory_left = self._memory_bytes
        self._files: BlockFiles | None = None
        self._slices = 0
        self._current = KeptBlocks()

    @property
    def has_room(self) -> bool:
        return self._memory_left > 0 or self._may_spill

    @property
    def has_spilled(self) -> bool:
        return self._files is not None

    def add(self, block: Columns) -> None:
        self._memory_left -= cols.nbytes(block)
        if self._memory_left > 0:
            self._current.in_memory.append(block)
            return
        if self._may_spill:
            self._may_spill = self._spill(block)
        if not self._may_spill:
            # Part of a slice is of no use, since all of it will be read again.
            self._current = KeptBlocks()

    def finish_slice(self) -> KeptBlocks | None:
        kept = self._current if self.has_room else None
        self._slices += 1
        self._current = KeptBlocks()
        return kept

    def _spill(self, block: Columns) -> bool:
        """Writes the block to disk, and says whether there was room."""
        with contextlib.suppress(cache.NoRoomError):
            self._files = self._files or BlockFiles("parsed tables")
            self._files.append(self._slices, block)
            self._current.files = self._files
            self._current.number = self._slices
            return True
        return False
