"""LeRobot datasets, in versions 2.0, 2.1 and 3.0."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.core.errors import BadRowError, DataError, MalformedError, warn
from offline_rl.core.specs import Array, Spec
from offline_rl.core.video_frames import VideoFrames
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats import keyed
from offline_rl.data.formats.base import Format, OpenForWriting, Shard
from offline_rl.data.formats.keyed import TASK, KeyChoice, StoredEpisode
from offline_rl.data.formats.lerobot import depth, metadata, video, writer
from offline_rl.data.formats.lerobot.metadata import Clip, EpisodePlace, Metadata
from offline_rl.data.formats.lerobot.writer import EXTRA
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.failures import StorageError
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles, scalars, values

_BOOKKEEPING = ("episode_index", "frame_index", "index")
# Lists of any length, which no column can hold.
_ANNOTATIONS = ("language_persistent", "language_events")
# `next.done` mostly marks just the last row. These mean that the episode could not go on.
_TERMINATIONS = ("next.success", "success", *roles.USUAL_NAMES["terminated"])
# Longer videos are read in several slices, side by side.
_SLICE_STEPS = 2**13
_TABLE_ROWS = 256
# A table may still hold episodes that were deleted from the list.
_MOST_UNLISTED_ROWS = 2**24
_TABLE_PATH = re.compile(r"(.*)/data/chunk-\d+/(episode_|file-)\d+\.parquet")


class LeRobot(Format):
    name = "lerobot"
    _writes_video = True
    folder_marker = metadata.INFO
    folder_files = writer.FILE_PATTERNS
    options = keyed.OPTIONS | {"split"}

    def folder_slices(
        self, files: Mapping[str, File], options: ReadOptions
    ) -> list[FileSlice] | None:
        info = metadata.read_info(files[metadata.INFO])
        if info is None:
            return None
        meta = metadata.read(info, files)
        unusable = _unusable_cameras(meta, files)
        choice = _choose_keys(meta, unusable, options)
        used = choice.keys_for(options)
        cameras = [key for key in meta.of_type("video") if key in used]
        reading = choice.reading("after its rows", unusable)
        episodes = _in_split(meta, options.split)
        _require_clips(episodes, cameras, meta.name)
        # Each slice gets only its own part of the list.
        shared = dataclasses.replace(meta, episodes=[])
        slices = []
        for group in _neighbours(episodes, cameras):
            paths = [path for path in _paths(group[0], cameras) if path in files]
            own_files = {path: files[path] for path in paths}
            read = functools.partial(_read, shared, choice, group, own_files)
            size = sum(episode.length for episode in group) * _step_bytes(meta, used)
            name = f"{meta.name}/{group[0].table_path}"
            slices.append(
                FileSlice(
                    name,
                    self.name,
                    size,
                    read,
                    whole_episodes=True,
                    reading=reading,
                    episodes=len(group),
                )
            )
        return slices

    def check_loose_files(self, files: Sequence[File]) -> None:
        for file in files:
            if file.zip_member and file.name.endswith(f"/{metadata.INFO}"):
                archive = file.name.removesuffix(f"/{file.zip_member}")
                raise DataError(
                    f"{archive} is a zipped LeRobot dataset. Unzip it, and name its folder."
                )
        tables = {match[1]: file for file in files if (match := _TABLE_PATH.fullmatch(file.path))}
        for folder, file in tables.items():
            # A user may be allowed to see no more than the tables.
            with contextlib.suppress(StorageError):
                if file.storage.exists(f"{folder}/videos"):
                    warn(
                        "These are the tables of a LeRobot dataset, without its cameras. "
                        f"Read {folder} to get those."
                    )

    def _may_replace(self, names: Collection[str]) -> bool:
        # Videos that we did not write may be the only copy of a recording, so they are kept.
        return writer.COPIED in names or not any(name.endswith(".mp4") for name in names)

    def write_folder(self, open_file: OpenForWriting, shards: Iterable[Shard]) -> None:
        blocks = ((block.episodes for block in shard.blocks) for shard in shards)
        writer.write(open_file, blocks)


def _unusable_cameras(meta: Metadata, files: Mapping[str, File]) -> dict[str, str]:
    """The cameras that cannot be read, each with the reason."""
    unusable = {}
    for key in meta.of_type("video"):
        if not any(key in each.clips and each.clips[key].path in files for each in meta.episodes):
            unusable[key] = "it has no video files"
        elif depth.is_marked(meta.features[key]):
            unusable[key] = "depth video is not read"
    return unusable


def _choose_keys(meta: Metadata, unusable: Mapping[str, str], options: ReadOptions) -> KeyChoice:
    keys = [key for key in meta.features if key not in (*_BOOKKEEPING, *_ANNOTATIONS, *unusable)]
    if meta.tasks and "task_index" in keys and TASK not in keys:
        keys.append(TASK)
    cameras = [key for key in meta.of_type("video", "image") if key in keys]
    observed = [key for key in keys if key.startswith("observation.")]
    # Some datasets have no such prefix.
    if set(observed) <= set(cameras):
        observed += [key for key in keys if key not in observed and _is_named_as_obs(key)]
    observed += [key for key in cameras if key not in observed and not key.startswith(EXTRA)]
    observed = [key for key in keys if key in observed and not depth.is_picture(key, meta)]
    usual = keyed.observation_names({keyed.short_name(k): k for k in observed})
    actions = [key for key in keys if roles.role_named(key) == "action"]
    if actions:
        usual["action"] = actions[0]
    else:
        usual |= {key.replace(".", "/", 1): key for key in keys if key.startswith("action.")}
    rewards = [key for key in roles.USUAL_NAMES["reward"] if key in keys]
    if rewards:
        usual["reward"] = rewards[0]

    chosen = roles.chosen_names(options)
    chooses_obs = any(ours.partition("/")[0] == "obs" for ours in options.columns)
    for key, why in unusable.items():
        if key in chosen or keyed.short_name(key) in chosen:
            raise DataError(f"{meta.name}: the camera '{key}' cannot be used: {why}.")
        if not chooses_obs:
            warn(f"{meta.name}: the camera '{key}' is left out: {why}.")
    return KeyChoice.of(keys, usual, cameras, options, meta.name)


def _is_named_as_obs(key: str) -> bool:
    return key.partition(".")[0] in roles.USUAL_NAMES["obs"]


def _in_split(meta: Metadata, split: str | None) -> list[EpisodePlace]:
    if meta.declared_episodes not in (None, len(meta.episodes)):
        warn(
            f"{meta.name} lists {len(meta.episodes)} episodes, but claims {meta.declared_episodes}."
        )
    if split is None:
        return meta.episodes
    if split not in meta.splits:
        raise DataError(f"{meta.name} has no split {split!r}. Choose one of {list(meta.splits)}.")
    with parsing(meta.name, "a split such as 0:50"):
        start, stop = map(int, meta.splits[split].split(":"))
    return [episode for episode in meta.episodes if start <= episode.number < stop]


def _require_clips(episodes: Sequence[EpisodePlace], cameras: Sequence[str], name: str) -> None:
    for episode, key in itertools.product(episodes, cameras):
        if key not in episode.clips:
            raise DataError(
                f"{name}, episode {episode.number}: meta/episodes names no video of the camera "
                f"'{key}'. Repair it, or choose other keys with --column obs=KEY,KEY (columns=)."
            )


def _paths(episode: EpisodePlace, cameras: Sequence[str]) -> list[str]:
    return [episode.table_path, *(episode.clips[key].path for key in cameras)]


def _neighbours(episodes: list[EpisodePlace], cameras: list[str]) -> Iterator[list[EpisodePlace]]:
    """Runs of episodes in the same files. The table and each camera change files on their own."""
    for _, run in itertools.groupby(episodes, lambda episode: _paths(episode, cameras)):
        group: list[EpisodePlace] = []
        steps = 0
        for episode in run:
            if cameras and steps >= _SLICE_STEPS:
                yield group
                group, steps = [], 0
            group.append(episode)
            steps += episode.length
        yield group


def _step_bytes(meta: Metadata, keys: list[str]) -> int:
    """A guess of what reading a step costs. A video's size on disk says little of that."""
    sizes = [np.prod(meta.features.get(key, {}).get("shape") or 1) for key in keys]
    return int(sum(sizes)) // 4 + 64


def _read(
    meta: Metadata,
    choice: KeyChoice,
    episodes: list[EpisodePlace],
    files: Mapping[str, File],
    options: ReadOptions,
) -> Iterator[Block]:
    with contextlib.ExitStack() as stack:
        reader = _EpisodeReader(meta, choice, files, options, stack)
        numbered = [(episode.number, episode) for episode in episodes]
        expected = "a whole table and videos"
        yield from choice.read(f"{meta.name}, episode ", expected, numbered, reader.find, options)


class _EpisodeReader:
    """Reads neighbouring episodes, and keeps their table open from one to the next."""

    def __init__(
        self,
        meta: Metadata,
        choice: KeyChoice,
        files: Mapping[str, File],
        options: ReadOptions,
        stack: contextlib.ExitStack,
    ) -> None:
        self._meta = meta
        self._choice = choice
        self._files = files
        self._options = options
        self._stack = stack
        self._table: _Table | None = None

    def find(self, episode: EpisodePlace) -> StoredEpisode:
        rows = self._rows(episode)
        flags = [key for key in _TERMINATIONS if key in rows.column_names]
        last_flags = [values.to_columns(key, rows[key][-1:])[key] for key in flags]
        terminated = any(scalars.to_flags(flag).any() for flag in last_flags)
        return StoredEpisode(functools.partial(self._load, episode, rows), terminated=terminated)

    def _file(self, path: str) -> File:
        if path not in self._files:
            raise MalformedError(
                f"its file {path} is missing, as after a download that was cut short"
            )
        return self._files[path]

    def _rows(self, episode: EpisodePlace) -> pa.Table:
        if self._table is None:
            stream = self._stack.enter_context(self._file(episode.table_path).open())
            keys = [*self._choice.keys_for(self._options), "task_index", *_TERMINATIONS]
            table = pq.ParquetFile(stream)
            count = table.metadata.num_rows
            if count > self._meta.steps + _MOST_UNLISTED_ROWS:
                raise MalformedError(
                    f"{episode.table_path} has {count:,} rows, but the dataset lists only "
                    f"{self._meta.steps:,} steps"
                )
            # Each row's episode number and place are held while the table is open.
            self._options.require_room(16 * count, f"{self._meta.name}/{episode.table_path}")
            self._table = _Table(table, keys)
        rows = self._table.rows_of(episode.number)
        if len(rows) != episode.length or not len(rows):
            raise MalformedError(
                f"its length is given as {episode.length}, but {episode.table_path} has "
                f"{len(rows)} rows of it"
            )
        if "frame_index" in rows.column_names:
            gaps = np.flatnonzero(np.diff(np.ravel(rows["frame_index"].to_pylist())) != 1)
            if len(gaps):
                raise MalformedError(f"frame_index does not count on by 1 after step {gaps[0]}")
        return rows

    def _load(self, episode: EpisodePlace, rows: pa.Table, key: str, role: str) -> Any:
        if key in episode.clips:
            return self._frames(episode.clips[key], episode.length)
        if key in rows.column_names and depth.is_picture(key, self._meta):
            place = f"{self._meta.name}, episode {episode.number}"
            return depth.decode(rows[key], place, self._options)
        if key in rows.column_names:
            feature = self._meta.features[key]
            # A vector of one number is stored as that number.
            is_vector = role in ("obs", "action") and feature["dtype"].startswith("float")
            is_stored_bare = pa.types.is_floating(rows[key].type)
            return rows[key].to_numpy()[:, None] if is_vector and is_stored_bare else rows[key]
        if key == TASK:
            return self._tasks(np.ravel(rows["task_index"].to_pylist()).tolist())
        raise BadRowError(0, f"expected this column in {episode.table_path}, but it has none")

    def _tasks(self, indices: list[int]) -> pa.Array:
        if unknown := set(indices) - self._meta.tasks.keys():
            raise MalformedError(f"its task_index {min(unknown)} is not in the list of tasks")
        return pa.array([self._meta.tasks[index] for index in indices], pa.large_string())

    def _frames(self, clip: Clip, count: int) -> VideoFrames:
        file = video.VideoFile(self._file(clip.path), self._meta.fps)
        numbers = _frames_of_rows(clip, count, file.index, file.fps)
        return VideoFrames.of(file, numbers, Spec(file.index.shape, "uint8"), self._options.budget)


def _frames_of_rows(clip: Clip, rows: int, index: video.FrameIndex, fps: float) -> Array:
    """Each row's frame number, `[rows]`, found by time as LeRobot does. Spare frames are fine."""
    wanted = clip.start_seconds + np.arange(rows) / fps
    frames = index.nearest(wanted)
    (lacking,) = np.nonzero(~(np.abs(index.seconds[frames] - wanted) * fps < 0.5))
    if len(lacking):
        raise MalformedError(
            f"step {lacking[0]} needs a frame at {wanted[lacking[0]]:.3f} s, but {clip.path} has "
            f"none there. It has {len(index)} frames, up to {index.seconds[-1]:.3f} s"
        )
    return frames


class _Table:
    """A Parquet file of steps, read forwards. Pictures can make it too large to hold whole."""

    def __init__(self, file: pq.ParquetFile, keys: list[str]) -> None:
        self._file = file
        self._columns = [n for n in file.schema_arrow.names if n in (*keys, "frame_index")]
        numbers = file.read(["episode_index"])["episode_index"]
        episodes = np.ravel(values.to_columns("", numbers)[""])
        self._rows_by_episode = np.argsort(episodes, kind="stable")
        self._sorted_episodes = episodes[self._rows_by_episode]
        self._first_row: int
        self._held: pa.Table
        self._rewind()

    def rows_of(self, episode: int) -> pa.Table:
        start, stop = np.searchsorted(self._sorted_episodes, [episode, episode + 1])
        rows = self._rows_by_episode[start:stop]
        if not len(rows):
            return pa.table({})
        if rows[0] < self._first_row:
            self._rewind()
        while True:
            passed = min(len(self._held), rows[0] - self._first_row)
            self._held = self._held.slice(passed)
            self._first_row += passed
            if rows[-1] < self._first_row + len(self._held):
                return self._held.take(rows - self._first_row)
            more = pa.Table.from_batches([next(self._batches)])
            self._held = pa.concat_tables([self._held, more]) if len(self._held) else more

    def _rewind(self) -> None:
        self._batches = self._file.iter_batches(
            _TABLE_ROWS, columns=self._columns, use_threads=False
        )
        self._held = pa.table({})
        self._first_row = 0
