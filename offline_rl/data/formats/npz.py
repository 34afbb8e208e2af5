"""NumPy's archives of plain arrays."""

import functools
import operator
from collections.abc import Iterator

from offline_rl.core.errors import DataError
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.containers import npz
from offline_rl.data.formats.base import Format
from offline_rl.data.layouts import named_arrays
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import ZIP, File


class NPZ(Format):
    name = "npz"

    def detect(self, file: File, head: bytes) -> bool:
        return head.startswith(npz.NPY_MAGIC) or (head.startswith(ZIP) and npz.is_npz(file))

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        if head.startswith(npz.NPY_MAGIC):
            raise DataError(
                f"{file.name} is a single NumPy array, which does not say what its columns are. "
                "Load your arrays and use from_arrays, or save them together with "
                "numpy.savez(path, observations=..., actions=..., rewards=..., dones=...)."
            )
        read = functools.partial(_read, file)
        return [FileSlice(file.name, self.name, file.size, read, self_contained=True)]


def _read(file: File, options: ReadOptions) -> Iterator[Block]:
    with npz.opened(file) as arrays:
        yield from named_arrays.read(file, arrays, operator.getitem, options)
