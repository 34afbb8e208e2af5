"""`BlockStream`: a remote file as a stream, which is fetched in large blocks."""

import collections
import io
from collections.abc import Callable
from typing import Any

BLOCK_BYTES = 2**21
_FEWEST_KEPT, _MOST_KEPT = 2, 16


class BlockStream(io.RawIOBase):
    """Keeps the latest blocks: few for a reader that goes straight on, more for one that jumps."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        """`fetch(start, count)` gives exactly those bytes."""
        self._fetch = fetch
        self._size = size
        self._position = 0
        self._blocks: collections.OrderedDict[int, bytes] = collections.OrderedDict()
        self._last_fetched = -1
        self._kept = _FEWEST_KEPT

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, start = divmod(self._position, BLOCK_BYTES)
        piece = memoryview(self._block(number))[start : start + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _block(self, number: int) -> bytes:
        if number not in self._blocks:
            if number != self._last_fetched + 1:
                self._kept = min(_MOST_KEPT, self._kept + 1)
            self._last_fetched = number
            if len(self._blocks) >= self._kept:
                self._blocks.popitem(last=False)
            start = number * BLOCK_BYTES
            self._blocks[number] = self._fetch(start, min(BLOCK_BYTES, self._size - start))
        self._blocks.move_to_end(number)
        return self._blocks[number]
