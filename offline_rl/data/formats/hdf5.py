"""HDF5: D4RL's flat arrays, d3rlpy's buffers, TorchRL's rollouts, or a group for each episode."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core import column_names, limits, memory
from offline_rl.core.errors import MalformedError
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats import array_families, named_arrays
from offline_rl.data.formats.base import Format
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles

MAGIC = b"\x89HDF\r\n\x1a\n"
# How often groups may be reached by a second path, as when all episodes link to one description.
_SPARE_LINKS, _LINKS_PER_GROUP = 2000, 16


class HDF5(Format):
    name = "hdf5"
    options = named_arrays.OPTIONS

    def detect(self, file: File, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        with opened(file) as top:
            # V-D4RL aligns its rows as Dreamer does.
            found = arrays(top) if "step_type" in top else {}
            if family := array_families.family_of(found, file.name):
                return family.slices(file, _opened_arrays, found, options)
            if named_arrays.is_d3rlpy_2(top) or "episode_terminals" in top:
                layout = "d3rlpy"
            elif any(roles.role_named(key) for key in top):
                layout = "d4rl"
            else:
                layout = "hdf5"
        read = functools.partial(_read, file)
        return [FileSlice(file.name, layout, file.size, read, self_contained=True)]


@contextlib.contextmanager
def _opened_arrays(file: File, budget: int | None) -> Iterator[array_families.Arrays]:
    with opened(file) as top:
        yield arrays(top, budget, file.name)


def _read(file: File, options: ReadOptions) -> Iterator[Block]:
    with _opened_arrays(file, options.budget) as found:
        yield from named_arrays.read(file, found, load, options)


@contextlib.contextmanager
def opened(file: File) -> Iterator[Any]:
    import h5py

    with parsing(file.name, "a whole HDF5 file"), file.open() as stream, h5py.File(stream) as top:
        yield top


def members(group: Any, key: str) -> list[str]:
    """The names in a subgroup, or none if it is no plain group."""
    import h5py

    is_plain = isinstance(group.get(key, getlink=True), h5py.HardLink)
    return list(group[key]) if is_plain and isinstance(group[key], h5py.Group) else []


def arrays(group: Any, budget: int | None = None, place: str = "") -> dict[str, Any]:
    """The group's arrays by path, not yet read. None may point at another file.

    With a `budget`, compressed chunks must fit in it, since each is decompressed whole.
    """
    found = dict(_walk(group, "", collections.Counter()))
    for name, array in found.items() if budget else ():
        if array.chunks and array.id.get_create_plist().get_nfilters():
            what = f"{place}: a chunk of '{name}'"
            chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
            memory.require(chunk_bytes, budget, what, ", or save it in smaller chunks")
    return found


def _walk(group: Any, prefix: str, visits: collections.Counter[Any]) -> Iterator[tuple[str, Any]]:
    import h5py

    column_names.check_nesting(prefix)
    # Groups that link to each other can give a small file billions of paths.
    visits[group.id] += 1
    visits[None] += visits[group.id] > 1
    if visits[None] > _SPARE_LINKS + _LINKS_PER_GROUP * len(visits):
        raise MalformedError(f"its groups link to each other too often, as at '{prefix}'")
    for key in sorted(group, key=column_names.natural_key):
        if isinstance(group.get(key, getlink=True), h5py.ExternalLink):
            raise MalformedError(
                f"'{prefix}{key}' is a link to another file, which is not followed"
            )
        item = group[key]
        if isinstance(item, h5py.Group):
            yield from _walk(item, f"{prefix}{key}/", visits)
        elif item.external or item.is_virtual:
            raise MalformedError(
                f"'{prefix}{key}' is stored in another file, which is not followed"
            )
        elif item.shape is not None:
            yield prefix + key, item


def load(array: Any, rows: Any = slice(None)) -> Any:
    """Some rows, or with `()` a single value. Text comes as `str`, and images as `bytes`."""
    limits.check_picture(array.name, array.shape[1:])
    count = total = 1
    if array.shape:
        count = len(range(*rows.indices(len(array))))
        total = max(1, len(array))
    limits.check_decompressed(array.name, array.nbytes * count / total)
    if array.dtype.kind not in "OS":
        return array[rows]
    with contextlib.suppress(TypeError, UnicodeDecodeError):
        return array.asstr("utf-8")[rows]
    loaded = array[rows]
    # JPEG frames are stored as arrays of bytes, each of its own length.
    if array.shape and len(loaded) and getattr(loaded[0], "dtype", None) == np.uint8:
        return [frame.tobytes() for frame in loaded]
    return loaded
