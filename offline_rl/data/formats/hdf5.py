"""HDF5 files, and D4RL's layout in them: flat arrays with one row a step."""

import functools
from collections.abc import Iterator

import numpy as np

from offline_rl.core import column_names, limits
from offline_rl.core.errors import MalformedError
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.containers.hdf5 import MAGIC, arrays, load, opened
from offline_rl.data.formats.base import Format
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles, steps


class HDF5(Format):
    """D4RL's layout."""

    name = "hdf5"

    def detect(self, file: File, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        read = functools.partial(_read_d4rl, file)
        return [FileSlice(file.name, "d4rl", file.size, read, self_contained=True)]


def _read_d4rl(file: File, options: ReadOptions) -> Iterator[Block]:
    with opened(file) as top:
        found = {
            name: a for name, a in arrays(top).items() if column_names.root(name) != "metadata"
        }
        sources = roles.resolve(list(found), options.columns, file.name)
        count = len(found[roles.used(sources, column_names.under("action", sources))[0]])
        for name in roles.used(
            sources, [n for n in sources if column_names.root(n) in roles.USUAL_NAMES]
        ):
            if len(found[name]) != count:
                raise MalformedError(
                    f"expected {count} rows of '{name}', but found {len(found[name])}"
                )
            # HDF5 reads chunks that were never written as zeros, however many the shape claims.
            if found[name].nbytes > max(limits.DECOMPRESSED_BYTES, 2000 * file.size):
                raise MalformedError(
                    f"'{name}' claims {found[name].nbytes:,} bytes, more than is stored"
                )
        found = {name: array for name, array in found.items() if len(array) == count}
        block = max(1, options.block_bytes * count // max(1, sum(a.nbytes for a in found.values())))
        for start in range(0, count, block):
            table = {name: load(a, slice(start, start + block)) for name, a in found.items()}
            rows = np.arange(start, min(count, start + block)) + 1
            yield from steps.to_steps(table, f"{file.name}, row", rows, options)
