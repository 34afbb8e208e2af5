"""Writes episodes as a folder of shards, in any format that has a writer."""

import contextlib
import itertools
import posixpath
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError, require_choice
from offline_rl.core.signals import exit_on_termination
from offline_rl.core.specs import Spaces
from offline_rl.data.blocks import merge_small, row_type
from offline_rl.data.formats import registry
from offline_rl.data.formats.base import Format, NumberedBlock, Shard
from offline_rl.data.reading import Reading
from offline_rl.data.storage.failures import StorageError
from offline_rl.data.storage.replacing import Replacement
from offline_rl.data.storage.store import PathLike, Storage, locate

_LAYOUTS = ("episodes", "transitions")
_SHARD_BYTES = 64 * 2**20
_BLOCK_BYTES = 2**21


def write(
    blocks: Iterable[Episodes],
    path: PathLike,
    *,
    format: str,
    layout: str | None,
    spaces: Spaces,
    overwrite: bool,
    reading: Reading | None = None,
    shard_steps: int | None = None,
) -> None:
    """Writes shards into the folder `path`, and replaces its old data once the new is whole."""
    writer = registry.writer(format)
    require_choice("layout", layout, None, *_LAYOUTS)
    if layout == "transitions" and format != "tfrecord":
        raise UserError("The transitions layout is a TFRecord layout. Add --format tfrecord.")
    storage, target = locate(path)
    replacement = Replacement(storage, target)
    if storage.is_file(target):
        raise UserError(f"{path} is a file. Name a new folder to write into.")
    _check_target(list(replacement.old_names()), path, overwrite)
    if not writer._writes_video:
        blocks = map(Episodes.without_video, blocks)
    shards = (
        Shard(group, spaces, layout, reading or Reading())
        for group in _group_into_shards(blocks, shard_steps)
    )
    with exit_on_termination(), contextlib.closing(replacement):
        try:
            names = _write_shards(writer, shards, storage, replacement.staging)
            # Another process may have written there meanwhile.
            _check_target(list(replacement.old_names()), path, overwrite)
            replacement.commit(names)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error}. {replacement.state}.") from error
        except StorageError as error:
            raise StorageError(f"{error} As for {path}: {replacement.state}.") from error


def _write_shards(
    writer: Format, shards: Iterable[Shard], storage: Storage, folder: str
) -> dict[str, str]:
    """Writes the files, and maps each one's name to its final name, which may hold their count."""
    storage.make_folder(folder)
    names = []

    def open_file(name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        names.append(name)
        storage.make_folder(posixpath.dirname(f"{folder}/{name}"))
        return storage.writing(f"{folder}/{name}")

    if writer.folder_files:
        writer.write_folder(open_file, shards)
        return {name: name for name in names}
    for number, shard in enumerate(shards):
        with open_file(Format.shard_name(writer, number, count=0)) as stream:
            writer.write(stream, shard)
    return {name: writer.shard_name(number, len(names)) for number, name in enumerate(names)}


def _check_target(names: list[str], path: PathLike, overwrite: bool) -> None:
    """Only files that a format wrote may be replaced."""
    if not registry.are_written_names(names):
        raise UserError(f"{path} holds files that we did not write. Name a new folder.")
    if names and not overwrite:
        raise UserError(f"{path} already holds data. Name a new folder, or add --overwrite.")


def _group_into_shards(
    blocks: Iterable[Episodes], shard_steps: int | None
) -> Iterator[Iterator[NumberedBlock]]:
    for _, group in itertools.groupby(_assign_shards(blocks, shard_steps), lambda pair: pair[0]):
        yield (block for _, block in group)


def _assign_shards(
    blocks: Iterable[Episodes], shard_steps: int | None
) -> Iterator[tuple[int, NumberedBlock]]:
    """A new shard starts when one is full, or when the columns change."""
    shard = 0
    fullness = 0.0
    episodes = 0
    previous_types = None
    for merged in merge_small(blocks, _BLOCK_BYTES):
        assert isinstance(merged, Episodes)
        for block in merged.in_blocks(_BLOCK_BYTES * merged.steps // merged.nbytes):
            types = _column_types(block)
            if fullness >= 1 or previous_types not in (None, types):
                shard += 1
                fullness = 0
            yield shard, NumberedBlock(episodes, block)
            fullness += max(block.nbytes / _SHARD_BYTES, block.steps / (shard_steps or np.inf))
            episodes += len(block)
            previous_types = types


def _column_types(block: Episodes) -> dict[str, Any]:
    types: dict[str, Any] = {"@id": block.ids.dtype.kind}
    for name, column in block.columns.items():
        types[name] = row_type(column), getattr(column, "dtype", None)
    return types
