"""Minari datasets, stored as HDF5, Arrow or Parquet."""

import functools
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, Required

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from typing_extensions import TypedDict

from offline_rl.core import column_names, documents
from offline_rl.core.columns import Column, Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import BadRowError, MalformedError
from offline_rl.core.specs import NumberType, Shape, Space, Spaces
from offline_rl.data.bad_records import parsing, skipping
from offline_rl.data.blocks import Block, BlockReader, FileSlice, with_origin
from offline_rl.data.formats import hdf5
from offline_rl.data.formats.base import Format
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import File
from offline_rl.data.tables import scalars, values

_OUR_NAMES = {"observations": "obs", "actions": "action", "rewards": "reward"}
# Minari stores a Tuple's parts as `_index_0`, `_index_1`...
_TUPLE_PART = re.compile(r"/_index_(\d+)(?=/|$)")
_FLAGS = ("terminations", "truncations")
_HDF5_FILE = "main_data.hdf5"
_EPISODE_FILE = re.compile(r"(\d+)/part-0\.(arrow|parquet)")
_READING = Reading.of_episodes(
    "where its group or file ends", obs="observations", action="actions", reward="rewards"
)


class _Space(TypedDict, total=False):
    type: Required[str]
    subspaces: dict[str, Any] | list[Any]
    shape: Shape
    dtype: NumberType


class Minari(Format):
    """A dataset's `data` folder, or its HDF5 file alone."""

    name = "minari"
    folder_marker = "metadata.json"

    def folder_slices(
        self, files: Mapping[str, File], options: ReadOptions
    ) -> list[FileSlice] | None:
        matches = [match for name in files if (match := _EPISODE_FILE.fullmatch(name))]
        if _HDF5_FILE in files:
            spaces = _declared_spaces(files["metadata.json"])
            file = files[_HDF5_FILE]
            return [_slice(file, functools.partial(_read_hdf5, file, spaces), spaces)]
        if not matches:
            return None
        spaces = _declared_spaces(files["metadata.json"])
        slices = []
        for match in matches:
            file = files[match[0]]
            read = functools.partial(_read_table, file, int(match[1]), spaces)
            slices.append(_slice(file, read, spaces))
        return slices

    def detect(self, file: File, head: bytes) -> bool:
        if not head.startswith(hdf5.MAGIC):
            return False
        with hdf5.opened(file) as top:
            if not len(top) or not all(re.fullmatch(r"episode_\d+", key) for key in top):
                return False
            return {"observations", "actions", *_FLAGS} <= set(hdf5.members(top, next(iter(top))))

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        return [_slice(file, functools.partial(_read_hdf5, file, {}), {})]


def _slice(file: File, read: BlockReader, spaces: Spaces) -> FileSlice:
    return FileSlice(
        file.name, "minari", file.size, read, whole_episodes=True, spaces=spaces, reading=_READING
    )


def _declared_spaces(metadata_file: File) -> Spaces:
    with parsing(metadata_file.name, "Minari's metadata"):
        metadata = documents.from_json(dict[str, Any], metadata_file.read_metadata())
        spaces: Spaces = {}
        for ours, theirs in (("obs", "observation_space"), ("action", "action_space")):
            if theirs in metadata:
                spaces |= _leaf_spaces(ours, metadata[theirs])
        return spaces


def _leaf_spaces(name: str, space: Any) -> Spaces:
    """A stored space's leaves, by column. Text gives none: its labels come from the data."""
    column_names.check_nesting(name)
    if isinstance(space, str):
        space = documents.parsed(space)
    space = documents.checked(_Space, space)
    match space["type"]:
        case "Dict" | "Tuple":
            parts = space["subspaces"]
            keyed_parts = parts.items() if isinstance(parts, dict) else enumerate(parts)
            leaves: Spaces = {}
            for key, part in keyed_parts:
                leaves |= _leaf_spaces(f"{name}/{key}", part)
            return leaves
        case "Box":
            box = Space.stored(False, space["shape"], space["dtype"], space["low"], space["high"])
            return {name: box}
        case "Discrete" | "MultiDiscrete":
            choices = np.array(space.get("n", space.get("nvec")))
            start = np.array(space.get("start", 0))
            return {name: Space.stored(True, choices.shape, "int64", start, start + choices - 1)}
        case "MultiBinary":
            return {name: Space.stored(True, tuple(np.atleast_1d(space["n"])), "int8", 0, 1)}
    return {}


def _read_hdf5(file: File, spaces: Spaces, options: ReadOptions) -> Iterator[Block]:
    with hdf5.opened(file) as top:
        for key in sorted(top, key=column_names.natural_key):
            number = int(key.removeprefix("episode_"))
            yield from skipping(_read_group(file, top[key], number, spaces, options), options)


def _read_group(
    file: File, group: Any, number: int, spaces: Spaces, options: ReadOptions
) -> Iterator[Block]:
    place = f"{file.name}, episode {number}"
    with parsing(place, "a Minari episode"):
        arrays = hdf5.arrays(group, options.budget, place)
        arrays = {name: array for name, array in arrays.items() if array.shape}
        options.require_room(sum(array.nbytes for array in arrays.values()), place)
        stored = {name: hdf5.load(array) for name, array in arrays.items()}
        yield with_origin(_episode(stored, number, spaces), f"{file.name}, episode", number)


def _read_table(file: File, number: int, spaces: Spaces, options: ReadOptions) -> Iterator[Block]:
    with parsing(file.name, "a Minari episode as an Arrow or Parquet file"), file.open() as stream:
        options.require_room(file.size, file.name)
        if file.path.endswith(".parquet"):
            table = pq.ParquetFile(stream).read()
        else:
            table = pa.ipc.open_file(stream).read_all()
        table.validate(full=True)
        # The final observation's row is padding in every other column.
        stored = {
            name: table[name] if name == "observations" else table[name][:-1]
            for name in table.column_names
        }
        folder = posixpath.dirname(posixpath.dirname(file.name))
        yield with_origin(_episode(stored, number, spaces), f"{folder}, episode", number)


def _episode(stored: Mapping[str, Any], number: int, spaces: Spaces) -> Episodes:
    columns: Columns = {}
    for theirs, raw in stored.items():
        top, slash, rest = theirs.partition("/")
        name = _OUR_NAMES.get(top, top) + _TUPLE_PART.sub(r"/\1", slash + rest)
        try:
            columns |= values.to_columns(name, raw)
        except BadRowError as error:
            if top != "infos":
                raise MalformedError(f"step {error.row} of '{theirs}': {error}") from error
    terminated, truncated = (scalars.to_flags(columns.pop(name)) for name in _FLAGS)
    steps = len(terminated)
    for name, column in list(columns.items()):
        if name in spaces:
            columns[name] = _in_space(column, spaces[name])
        elif column_names.root(name) == "infos":
            columns[name] = column[:steps]
            if len(column) < steps:
                del columns[name]
    return Episodes.single(columns, number, bool(terminated[-1]), bool(truncated[-1]))


def _in_space(column: Column, space: Space) -> Column:
    if not isinstance(column, np.ndarray):
        return column
    if column.dtype == np.uint8 and column[0].size != space.size:
        # JPEG frames that happen to be equally long are stored as a plain array.
        return pa.array([frame.tobytes() for frame in column], pa.large_binary())
    return column.reshape(len(column), *space.shape)
