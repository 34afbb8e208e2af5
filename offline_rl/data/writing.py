"""Writes episodes as a folder of shards, in any format that has a writer."""

import itertools
import posixpath
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from fsspec import AbstractFileSystem

from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError, require_choice
from offline_rl.core.signals import exit_on_termination
from offline_rl.core.specs import Spaces
from offline_rl.data.blocks import merge_small, row_type
from offline_rl.data.formats import registry
from offline_rl.data.formats.base import Format, NumberedBlock, Shard
from offline_rl.data.reading import Reading
from offline_rl.data.storage import files
from offline_rl.data.storage.files import PathLike

_LAYOUTS = ("episodes", "transitions")
_SHARD_BYTES, _BLOCK_BYTES = 64 * 2**20, 2**21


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
    """Fills a hidden folder beside `path`, and gives it that name once it is complete."""
    writer = registry.writer(format)
    require_choice("layout", layout, None, *_LAYOUTS)
    if layout == "transitions" and format != "tfrecord":
        raise UserError("The transitions layout is a TFRecord layout. Add --format tfrecord.")
    filesystem, target = files.locate(path)
    _check_target(filesystem, target, path, overwrite)
    parent, name = posixpath.split(target)
    hidden = f"{parent}/.{name}.{uuid.uuid4().hex[:8]}"
    staging = f"{hidden}.new"
    retired = f"{hidden}.old"
    shards = (
        Shard(group, spaces, layout, reading or Reading())
        for group in _group_into_shards(blocks, shard_steps)
    )
    with exit_on_termination():
        try:
            _write_shards(writer, shards, filesystem, staging)
            # Another process may have written there meanwhile.
            if _check_target(filesystem, target, path, overwrite):
                files.move_folder(filesystem, target, retired)
            files.move_folder(filesystem, staging, target)
            files.remove_folder(filesystem, retired)
        except OSError as error:
            fate = "Nothing there was changed"
            if filesystem.exists(retired):
                fate = f"What was there is in {retired}"
            raise UserError(f"Cannot write {path}: {error}. {fate}.") from error
        finally:
            files.remove_folder(filesystem, staging)


def _write_shards(
    writer: Format, shards: Iterable[Shard], filesystem: AbstractFileSystem, folder: str
) -> None:
    filesystem.makedirs(folder, exist_ok=True)
    written = []
    for number, shard in enumerate(shards):
        written.append(f"{folder}/{Format.shard_name(writer, number, count=0)}")
        with filesystem.open(written[-1], "wb") as stream:
            writer.write(stream, shard)
    # A format's own names may hold the number of shards, which is known only now.
    for number, path in enumerate(written):
        final_path = f"{folder}/{writer.shard_name(number, len(written))}"
        if final_path != path:
            filesystem.mv(path, final_path)


def _check_target(
    filesystem: AbstractFileSystem, target: str, path: PathLike, overwrite: bool
) -> bool:
    """Whether the target holds shards that are to be replaced. Anything else there is refused."""
    if filesystem.isfile(target):
        raise UserError(f"{path} is a file. Name a new folder to write into.")
    present = filesystem.ls(target, detail=False) if filesystem.exists(target) else []
    if not all(registry.is_shard_name(posixpath.basename(entry)) for entry in present):
        raise UserError(f"{path} holds files that we did not write. Name a new folder.")
    if present and not overwrite:
        raise UserError(f"{path} already holds data. Name a new folder, or add --overwrite.")
    return bool(present)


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
