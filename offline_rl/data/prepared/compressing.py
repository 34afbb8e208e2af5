"""`Compressor`: packs a column of frames as they come, however long its episodes are."""

import os
import tempfile

import numpy as np

from offline_rl.core.packed_rows import OwnFile, PackedRows
from offline_rl.core.specs import Array
from offline_rl.data.prepared import cache
from offline_rl.data.storage.files import make_private_folder

LEAST_IN_MEMORY = 2**23


class Compressor:
    """Holds the first `room` bytes in memory, and moves on to a temporary file in the cache."""

    def __init__(self, room: int = LEAST_IN_MEMORY) -> None:
        self._room = room
        self._parts: list[PackedRows] = []
        self._nbytes = 0
        self._file: OwnFile | None = None
        # Where each of the file's rows starts, and where the last one ends.
        self._bounds = [0]

    def add(self, frames: Array) -> None:
        part = PackedRows.compress(frames)
        self._nbytes += part.nbytes
        if self._nbytes <= self._room or not self._parts:
            self._parts.append(part)
            return
        with cache.writing():
            self._file = self._file or _new_file()
            with open(self._file.descriptor, "ab", closefd=False) as stream:
                stream.writelines(part.stored_bytes())
        self._bounds += (self._bounds[-1] + np.cumsum(part.cells["size"], dtype=np.int64)).tolist()

    def column(self) -> PackedRows:
        if self._file is None:
            return PackedRows.concat(self._parts)
        later = PackedRows.within(self._file, np.array(self._bounds), self._parts[0].spec)
        return PackedRows.concat([*self._parts, later])


def _new_file() -> OwnFile:
    # The system's temporary folder is often in memory.
    make_private_folder(cache.root())
    with tempfile.TemporaryFile(dir=cache.root()) as file:
        return OwnFile(os.dup(file.fileno()), "A temporary file of frames")
