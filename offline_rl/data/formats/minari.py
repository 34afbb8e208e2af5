"""Minari datasets, stored as HDF5 or as Arrow."""

import functools
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names, limits
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import MalformedError
from offline_rl.core.images import BadRowError
from offline_rl.core.specs import Space, Spaces
from offline_rl.data.bad_records import parsing, skipping
from offline_rl.data.blocks import Block, FileSlice, with_origin
from offline_rl.data.containers import hdf5
from offline_rl.data.formats.base import Format
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File
from offline_rl.data.tables import values

_NAMES = {"observations": "obs", "actions": "action", "rewards": "reward"}
_ARROW_EPISODE = re.compile(r"(\d+)/part-0\.arrow")


class Minari(Format):
    """A dataset's `data` folder, or its HDF5 file alone."""

    name = "minari"
    folder_marker = "metadata.json"

    def folder_slices(
        self, files: Mapping[str, File], options: ReadOptions
    ) -> list[FileSlice] | None:
        return pieces(files) if is_minari(files) else None

    def detect(self, file: File, head: bytes) -> bool:
        if not head.startswith(hdf5.MAGIC):
            return False
        with hdf5.opened(file) as top:
            return len(top) > 0 and all(key.startswith("episode_") for key in top)

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        return [hdf5_piece(file, {})]


def is_minari(files: Mapping[str, File]) -> bool:
    stored = "main_data.hdf5" in files or any(map(_ARROW_EPISODE.fullmatch, files))
    return "metadata.json" in files and stored


def pieces(files: Mapping[str, File]) -> list[FileSlice]:
    """`files` is the `data` folder's content, by path within it."""
    with parsing(files["metadata.json"].name, "Minari's metadata"):
        metadata = json.loads(files["metadata.json"].read(limits.RECORD_BYTES))
        spaces: Spaces = {}
        for ours, theirs in (("obs", "observation_space"), ("action", "action_space")):
            spaces |= _spaces(ours, metadata[theirs]) if theirs in metadata else {}
    if "main_data.hdf5" in files:
        return [hdf5_piece(files["main_data.hdf5"], spaces)]
    episodes = [
        (f, int(hit[1])) for name, f in files.items() if (hit := _ARROW_EPISODE.fullmatch(name))
    ]
    return [
        FileSlice(
            file.name,
            "minari",
            file.size,
            functools.partial(_read_arrow, file, id_, spaces),
            True,
            spaces,
        )
        for file, id_ in episodes
    ]


def hdf5_piece(file: File, spaces: Spaces) -> FileSlice:
    read = functools.partial(_read_hdf5, file, spaces)
    return FileSlice(file.name, "minari", file.size, read, True, spaces)


def _spaces(name: str, space: Any) -> Spaces:
    column_names.check_nesting(name)
    space = json.loads(space) if isinstance(space, str) else space
    match space["type"]:
        case "Dict" | "Tuple":
            parts = space["subspaces"]
            items = parts.items() if isinstance(parts, dict) else enumerate(parts)
            return {p: s for key, part in items for p, s in _spaces(f"{name}/{key}", part).items()}
        case "Box":
            return {
                name: Space.of(False, space["shape"], space["dtype"], space["low"], space["high"])
            }
        case "Discrete" | "MultiDiscrete":
            choices, start = (
                np.array(space.get("n", space.get("nvec"))),
                np.array(space.get("start", 0)),
            )
            return {name: Space.of(True, choices.shape, "int64", start, start + choices - 1)}
        case "MultiBinary":
            return {name: Space.of(True, tuple(np.atleast_1d(space["n"])), "int8", 0, 1)}
    return {}


def _read_hdf5(file: File, spaces: Spaces, options: ReadOptions) -> Iterator[Block]:
    def read_group(group: Any, id_: int) -> Iterator[Block]:
        with parsing(f"{file.name}, episode {id_}", "a Minari episode"):
            stored = {}
            for name, array in hdf5.arrays(group).items():
                rows = hdf5.load(array)
                # JPEG frames are stored as arrays of bytes, each of its own length.
                is_jpeg = rows.dtype == object and isinstance(rows[0], np.ndarray)
                stored[name] = [frame.tobytes() for frame in rows] if is_jpeg else rows
            yield with_origin(
                _episode(stored, id_, spaces, padded=False), f"{file.name}, episode", id_
            )

    with hdf5.opened(file) as top:
        for key in sorted(top, key=column_names.natural_key):
            yield from skipping(read_group(top[key], int(key.removeprefix("episode_"))), options)


def _read_arrow(file: File, id_: int, spaces: Spaces, options: ReadOptions) -> Iterator[Block]:
    with parsing(file.name, "a Minari episode in Arrow's file format"), file.open() as stream:
        table = pa.ipc.open_file(stream).read_all()
        table.validate(full=True)
        stored = dict(zip(table.column_names, table.columns, strict=True))
        episode = _episode(stored, id_, spaces, padded=True)
        yield with_origin(
            episode, f"{posixpath.dirname(posixpath.dirname(file.name))}, episode", id_
        )


def _episode(stored: Mapping[str, Any], id_: int, spaces: Spaces, padded: bool) -> Episodes:
    """In Arrow, the final observation's row is padding in every other column."""
    columns: Columns = {}
    for theirs, raw in stored.items():
        top, slash, rest = theirs.partition("/")
        name = _NAMES.get(top, top) + slash + rest.replace("_index_", "")
        try:
            columns |= values.to_columns(
                name, raw[:-1] if padded and top != "observations" else raw
            )
        except BadRowError as error:
            if top != "infos":
                raise MalformedError(f"step {error.row} of '{theirs}': {error}") from error
    terminated, truncated = (
        values.to_flags(columns.pop(n)) for n in ("terminations", "truncations")
    )
    for name, column in list(columns.items()):
        if name in spaces and isinstance(column, np.ndarray):
            if column.dtype == np.uint8 and column[0].size != spaces[name].size:
                # JPEG frames that happen to be equally long are stored as a plain array.
                columns[name] = pa.array([frame.tobytes() for frame in column], pa.large_binary())
            else:
                columns[name] = column.reshape(len(column), *spaces[name].shape)
        elif column_names.root(name) == "infos":
            columns[name] = column[: len(terminated)]
            if len(column) < len(terminated):
                del columns[name]
    return Episodes.single(columns, id_, bool(terminated[-1]), bool(truncated[-1]))
