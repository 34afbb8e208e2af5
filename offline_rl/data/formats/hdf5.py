"""HDF5 files, and D4RL's layout in them: flat arrays with one row a step."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core import column_names, limits
from offline_rl.core.errors import MalformedError
from offline_rl.data.blocks import Block, FileSlice, ReadOptions, reading
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles, steps

MAGIC = b"\x89HDF\r\n\x1a\n"


@contextlib.contextmanager
def opened(file: File) -> Iterator[Any]:
    import h5py

    with reading(file.name, "a whole HDF5 file"), file.open() as stream, h5py.File(stream) as top:
        yield top


def arrays(group: Any, prefix: str = "") -> dict[str, Any]:
    """The group's arrays by path, not yet read. None may point at another file."""
    import h5py

    column_names.check_nesting(prefix)
    found: dict[str, Any] = {}
    for key in sorted(group, key=column_names.natural_key):
        if isinstance(group.get(key, getlink=True), h5py.ExternalLink):
            raise MalformedError(
                f"'{prefix}{key}' is a link to another file, which is not followed"
            )
        item = group[key]
        if isinstance(item, h5py.Group):
            found |= arrays(item, f"{prefix}{key}/")
        elif item.external or item.is_virtual:
            raise MalformedError(
                f"'{prefix}{key}' is stored in another file, which is not followed"
            )
        elif item.shape:
            found[prefix + key] = item
    return found


def load(array: Any, rows: slice = slice(None)) -> Any:
    count = len(range(*rows.indices(len(array))))
    if array.nbytes * count > limits.DECOMPRESSED_BYTES * max(1, len(array)):
        raise MalformedError(
            f"'{array.name}' is past the limit of {limits.DECOMPRESSED_BYTES:,} bytes"
        )
    return array[rows]


def d4rl_pieces(file: File) -> list[FileSlice]:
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
