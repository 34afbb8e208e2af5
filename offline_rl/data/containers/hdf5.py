"""Opens HDF5 files, and lists and loads their arrays within the limits."""

import contextlib
from collections.abc import Iterator
from typing import Any

from offline_rl.core import column_names, limits
from offline_rl.core.errors import MalformedError
from offline_rl.data.bad_records import parsing
from offline_rl.data.storage.files import File

MAGIC = b"\x89HDF\r\n\x1a\n"


@contextlib.contextmanager
def opened(file: File) -> Iterator[Any]:
    import h5py

    with parsing(file.name, "a whole HDF5 file"), file.open() as stream, h5py.File(stream) as top:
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
