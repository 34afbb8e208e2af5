"""Sources of episodes that a user's code makes: `Dataset.map` and `from_episodes`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.core.errors import DataError, MalformedError, UserError
from offline_rl.core.memory import Budget
from offline_rl.core.specs import Array
from offline_rl.core.video_frames import VideoFrames
from offline_rl.data.blocks import Block, FileSlice, ReadWarning, merge_small, with_origin
from offline_rl.data.options import ReadOptions
from offline_rl.data.questions import OF_EPISODES
from offline_rl.data.reading import Reading
from offline_rl.data.source import Contents, Partition, ReadRequest, Source
from offline_rl.data.tables.own_episodes import as_block
from offline_rl.execution.engines import Engine

Edit = Callable[[Episode], Episode | Iterable[Episode] | None]
# These say where an episode's steps came from, and go with whatever it becomes.
_CARRIED = (column_names.FILE, column_names.ROW, column_names.PART)


def mapped(source: Source, edit: Edit) -> Source:
    """The episodes that `edit` gives for each of the source's. It runs wherever they are read."""
    if any(not folder.manifest.is_only_decoded for folder in source.prepared):
        raise UserError(
            "This data has connectors baked in, which a policy that is trained on its edited "
            "episodes would lack. Map the data first, and prepare the result."
        )

    def index(budget: Budget) -> Contents:
        contents = source.contents_within(budget)
        source.stop_if_in_doubt(OF_EPISODES)
        if not source.schema.ordered:
            raise UserError("This data is single transitions with no time order, and no episodes.")
        partitions: list[Partition] = [
            functools.partial(_edited_blocks, edit, each) for each in contents.partitions
        ]
        reading = _reading_after(edit, source)
        return contents._replace(partitions=partitions, reading=reading, counts=())

    return Source(
        index,
        source.engine,
        f"edited {source.description}",
        source.format,
        source.size,
        warnings=source.warnings,
        fill=source.fill,
        options=source.options,
        files=source.files,
        shares=source.shares,
    )


def _reading_after(edit: Edit, source: Source) -> Reading:
    """The source's reading, less the roles of the observation columns that `edit` changes.

    Only the first result is looked at. A policy can take an observation by its source columns'
    names only if the edit leaves that observation as it is.
    """
    reading = source.reading
    for episode in source.sample:
        before = column_names.flatten("obs", episode.obs)
        copies = {name: rows.copy() for name, rows in before.items()}
        for result in _results(edit, episode):
            after = column_names.flatten("obs", result.obs)
            changed = [
                name
                for name, rows in before.items()
                if not _has_same_features(after.get(name), rows)
                or not _are_equal(rows, copies[name])
            ]
            roles = {name: each for name, each in reading.roles.items() if name not in changed}
            return dataclasses.replace(reading, roles=roles)
    return reading


def _has_same_features(view: Any, rows: Any) -> bool:
    """Whether `view` is some of these rows, with all their features in the same order."""
    if not (isinstance(view, np.ndarray) and np.may_share_memory(view, rows)):
        return False
    return (view.shape[1:], view.strides[1:]) == (rows.shape[1:], rows.strides[1:])


def _are_equal(first: Any, second: Any) -> bool:
    return bool(np.array_equal(first, second, equal_nan=first.dtype.kind == "f"))


def _edited_blocks(
    edit: Edit, partition: Partition, request: ReadRequest
) -> Iterator[Episodes | ReadWarning]:
    def blocks() -> Iterator[Block]:
        # The function may look at any column.
        for block in partition(dataclasses.replace(request, wanted=None, packing=None)):
            if isinstance(block, ReadWarning):
                yield block
                continue
            carried = {name: block.columns[name] for name in _CARRIED if name in block.columns}
            for number, episode in enumerate(block):
                cameras = _cameras(block, number, episode)
                for result in _results(edit, episode):
                    made = _checked_block(result, f"What map made of episode {episode.id!r}")
                    origin = cols.take_all(carried, np.full(made.steps, block.offsets[number]))
                    yield made.replace(
                        columns=made.columns | origin | _still_video(cameras, result)
                    )

    for block in merge_small(blocks(), request.block_bytes):
        assert isinstance(block, Episodes | ReadWarning)
        yield block


class _Camera(NamedTuple):
    """An episode's video, and its pixels as the user's function gets them."""

    frames: VideoFrames
    pixels: Array
    checksum: int


def _cameras(block: Episodes, number: int, episode: Episode) -> dict[str, _Camera]:
    rows = slice(*block.obs_offsets[number : number + 2])
    return {
        name: _Camera(block.columns[name][rows], pixels, isal_zlib.crc32(pixels))
        for name, pixels in column_names.flatten("obs", episode.obs).items()
        if isinstance(block.columns.get(name), VideoFrames)
    }


def _still_video(cameras: Mapping[str, _Camera], result: Episode) -> dict[str, VideoFrames]:
    """The cameras that the edit left unchanged or only trimmed, as `VideoFrames` again.

    That lets them be written as video, and not as arrays of pixels.
    """
    kept = {}
    for name, rows in column_names.flatten("obs", result.obs).items():
        if name not in cameras or not np.may_share_memory(rows, cameras[name].pixels):
            continue
        frames, pixels, checksum = cameras[name]
        is_a_range = (rows.shape[1:], rows.strides) == (pixels.shape[1:], pixels.strides)
        if is_a_range and isal_zlib.crc32(pixels) == checksum:
            start = (rows.ctypes.data - pixels.ctypes.data) // pixels.strides[0]
            kept[name] = frames[start : start + len(rows)]
    return kept


def _results(edit: Edit, episode: Episode) -> list[Episode]:
    """Calls `edit` and returns its episodes as a list, leaving out those with no steps."""
    try:
        result = edit(episode)
        is_several = isinstance(result, Iterable) and not isinstance(result, dict | np.ndarray)
        results = list(result) if is_several else [result]  # type: ignore[arg-type]
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The function of map failed on episode {episode.id!r}: {error!r}"
        ) from error
    for each in results:
        if not isinstance(each, Episode | None):
            raise UserError(
                f"The function of map gave a {type(each).__name__} for episode {episode.id!r}. It "
                "has to give an Episode, a list of them, or None; see Episode.replace."
            )
    return [each for each in results if isinstance(each, Episode) and len(each)]


def _checked_block(episode: Episode, place: str) -> Episodes:
    try:
        return as_block(episode)
    except MalformedError as error:
        raise DataError(
            f"{place}: {error}. T steps have T actions, rewards and extras, and T or T+1 "
            "observations. To cut them all alike, use episode[START:STOP]."
        ) from error


def of_episodes(episodes: Iterable[Episode], fill: str | None) -> Source:
    blocks = []
    for number, episode in enumerate(episodes):
        if not isinstance(episode, Episode):
            raise UserError(f"from_episodes takes Episodes, but got a {type(episode).__name__}.")
        block = _checked_block(episode, f"The episodes, number {number}")
        # The user may go on changing their arrays.
        copies = {name: cols.take(c, np.arange(len(c))) for name, c in block.columns.items()}
        blocks.append(with_origin(block.replace(columns=copies), "the episodes, number", number))
    if not blocks:
        raise UserError("from_episodes got no episode.")
    if all(block.ids[0] == 0 for block in blocks):
        blocks = [block.replace(ids=np.array([number])) for number, block in enumerate(blocks)]
    size = sum(block.nbytes for block in blocks)
    read = functools.partial(_held, blocks)
    file_slice = FileSlice("the episodes", "episodes", size, read, whole_episodes=True)
    source = Source.of_slices([file_slice], ReadOptions(fill=fill), Engine(), "episodes")
    source.is_in_memory = True
    return source


def _held(blocks: list[Episodes], options: ReadOptions) -> Iterator[Block]:
    return iter(blocks)
