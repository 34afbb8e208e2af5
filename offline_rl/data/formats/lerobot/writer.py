"""Writes version 3.0 of LeRobot's format. No pixel changes: video is copied, and other pictures
become PNGs in the tables.
"""

import contextlib
import dataclasses
import io
import itertools
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.core import column_names, images
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column, Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError, warn
from offline_rl.core.specs import TEXT_SPEC, Array, Spec
from offline_rl.core.video_frames import VideoFrames
from offline_rl.data.formats.base import OpenForWriting
from offline_rl.data.formats.lerobot import video_writer
from offline_rl.data.formats.lerobot.metadata import INFO
from offline_rl.data.formats.lerobot.video import VideoFile
from offline_rl.data.formats.lerobot.video_writer import FILES_IN_CHUNK, CameraWriter
from offline_rl.data.tables import roles

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_EPISODES = "meta/episodes/chunk-000/file-000.parquet"
_TASKS = "meta/tasks.parquet"
_STATS = "meta/stats.json"
# Lists the cameras whose videos are copies.
COPIED = "meta/copied_videos.json"
_SHARDS = ("data/chunk-*/file-*.parquet", "videos/*/chunk-*/file-*.mp4")
FILE_PATTERNS = (INFO, _EPISODES, _TASKS, _STATS, COPIED, *_SHARDS)
# The prefix for an extra column whose name or kind would give it a role when it is read again.
EXTRA = "extra_"
# LeRobot reads the tasks with pandas, and takes their text from the index.
_TASKS_IN_PANDAS = {
    "index_columns": ["task"],
    "columns": [
        {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    ],
}
# LeRobot's own default, for data that has no timestamps.
_USUAL_FPS = 30
_PICTURES_SAMPLED, _SIDE_SAMPLED = 16, 96
_AXES = ["height", "width", "channel"]
# Some of LeRobot's policies normalise by these percentiles.
_PERCENTILES = (1, 10, 50, 90, 99)
_RANKS_KEPT = 500
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def write(open_file: OpenForWriting, shards: Iterable[Iterable[Episodes]]) -> None:
    """Each shard becomes one table."""
    with contextlib.closing(_Dataset(open_file)) as dataset:
        for number, blocks in enumerate(shards):
            chunk, file = divmod(number, FILES_IN_CHUNK)
            table = pa.concat_tables(dataset.add(block, chunk, file) for block in blocks)
            with open_file(_DATA_PATH.format(chunk_index=chunk, file_index=file)) as stream:
                pq.write_table(table, stream, row_group_size=1024)
    for path, content in dataset.metadata().items():
        with open_file(path) as stream:
            stream.write(content)


@dataclasses.dataclass
class _Dataset:
    """What the `meta` folder will say, gathered as the tables are written."""

    open_file: OpenForWriting
    cameras: dict[str, CameraWriter] = dataclasses.field(default_factory=dict)
    fps: float | None = None
    steps: int = 0
    features: dict[str, Any] = dataclasses.field(default_factory=dict)
    tasks: dict[str, int] = dataclasses.field(default_factory=dict)
    episodes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    stats: dict[str, "_Statistics"] = dataclasses.field(default_factory=dict)

    def add(self, block: Episodes, chunk: int, file: int) -> pa.Table:
        _check_fits(block, is_first=not self.episodes)
        self.fps = self.fps or _fps_of(block)
        texts = _task_texts(block)
        tasks = np.array([self.tasks.setdefault(text, len(self.tasks)) for text in texts])
        columns, bookkeeping = _logged_columns(block), self._bookkeeping(block, tasks)
        if self._keeps_times(columns.get("timestamp"), bookkeeping["timestamp"]):
            columns[f"{EXTRA}timestamp"] = columns["timestamp"]
        columns |= bookkeeping
        videos = {key: each for key, each in columns.items() if isinstance(each, VideoFrames)}
        for start, stop in itertools.pairwise(block.offsets.tolist()):
            self.episodes.append({
                "episode_index": len(self.episodes),
                "tasks": list(dict.fromkeys(texts[start:stop])),
                "length": stop - start,
                "data/chunk_index": chunk,
                "data/file_index": file,
                "dataset_from_index": self.steps + start,
                "dataset_to_index": self.steps + stop,
                "meta/episodes/chunk_index": 0,
                "meta/episodes/file_index": 0,
            })  # fmt: skip
            for key, frames in videos.items():
                camera = self.cameras.setdefault(key, CameraWriter(key, self.open_file))
                self.episodes[-1] |= camera.add(frames[start:stop])
        self.steps += block.steps
        features = {key: _feature(cols.spec_of(column)) for key, column in columns.items()}
        for key in videos:
            features[key] |= {"dtype": "video", "names": _AXES}
        if self.features not in ({}, features):
            raise UserError(
                f"{block.place('action', 0)}: its columns differ from the first episode's, and "
                "LeRobot needs the same in all. Write parquet."
            )
        self.features = features
        for key, column in columns.items():
            if features[key]["dtype"] != "string":
                self.stats.setdefault(key, _Statistics()).add(column)
        return pa.table({key: _to_arrow(columns[key]) for key in columns if key not in videos})

    def close(self) -> None:
        for camera in self.cameras.values():
            camera.close()

    def _keeps_times(self, logged: Any, even: Any) -> bool:
        """Whether the log's own times get a column, since LeRobot's run evenly from 0."""
        if self.features or logged is None:
            return logged is not None and f"{EXTRA}timestamp" in self.features
        is_number = isinstance(logged, np.ndarray) and logged.shape == even.shape
        return not (is_number and np.allclose(logged, even, rtol=1e-3, atol=1e-3))

    def _bookkeeping(self, block: Episodes, tasks: Array) -> Columns:
        assert self.fps
        frames = cols.ranges(np.zeros_like(block.lengths), block.lengths)
        is_last = frames == np.repeat(block.lengths - 1, block.lengths)
        return {
            "next.done": is_last,
            "next.terminated": is_last & np.repeat(block.terminated, block.lengths),
            "timestamp": (frames / self.fps).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.repeat(len(self.episodes) + np.arange(len(block)), block.lengths),
            "index": self.steps + np.arange(block.steps),
            "task_index": tasks,
        }

    def metadata(self) -> dict[str, bytes]:
        for key, camera in self.cameras.items():
            self.features[key]["info"] = camera.info
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": len(self.episodes),
            "total_frames": self.steps,
            "total_tasks": len(self.tasks),
            "chunks_size": FILES_IN_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self.fps,
            "splits": {"train": f"0:{len(self.episodes)}"},
            "data_path": _DATA_PATH,
            "video_path": video_writer.PATH if self.cameras else None,
            "features": self.features,
        }
        tasks = pa.table({"task_index": list(self.tasks.values()), "task": list(self.tasks)})
        stats = {key: each.to_json() for key, each in self.stats.items()}
        return {
            _EPISODES: _as_parquet(pa.Table.from_pylist(self.episodes)),
            _TASKS: _as_parquet(
                tasks.replace_schema_metadata({"pandas": json.dumps(_TASKS_IN_PANDAS)})
            ),
            _STATS: json.dumps(stats, indent=1).encode(),
            **({COPIED: json.dumps(list(self.cameras)).encode()} if self.cameras else {}),
            INFO: json.dumps(info, indent=1).encode(),
        }


class _Statistics:
    """The statistics that LeRobot normalises by. A picture's are by channel, from 0 to 1."""

    def __init__(self) -> None:
        # Each block's row count, min, max, mean and variance.
        self._blocks: list[tuple[int, Array, Array, Array, Array]] = []
        # For percentiles: evenly spaced quantiles of each block, and how many rows each stands for.
        self._ranked: list[Array] = []
        self._weights: list[Array] = []

    def add(self, column: Column) -> None:
        if isinstance(column, np.ndarray):
            row_shape = column.shape[1:] or (1,)
            rows = column.reshape(len(column), *row_shape).astype(np.float64)
        else:
            sample = column.take(np.linspace(0, len(column) - 1, _PICTURES_SAMPLED).astype(int))
            spec = cols.spec_of(column)
            pictures = images.decode(sample, spec) if spec.encoding else sample.unpack()
            stride = max(1, spec.shape[0] // _SIDE_SAMPLED)
            pictures = pictures[:, ::stride, ::stride]
            channels = pictures.shape[3:] or (1,)
            rows = pictures.reshape(-1, *channels, 1, 1) / 255
        self._blocks.append((len(column), rows.min(0), rows.max(0), rows.mean(0), rows.var(0)))
        kept = min(len(rows), _RANKS_KEPT)
        ranks = ((np.arange(kept) + 0.5) * len(rows) / kept).astype(int)
        self._ranked.append(np.sort(rows, 0)[ranks])
        self._weights.append(np.full(kept, len(column) / kept))

    def to_json(self) -> dict[str, Any]:
        counts, lows, highs, means, variances = map(np.array, zip(*self._blocks, strict=True))
        mean = np.average(means, 0, counts)
        std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
        ranked, weights = np.concatenate(self._ranked), np.concatenate(self._weights)
        percentiles = np.percentile(ranked, _PERCENTILES, 0, method="inverted_cdf", weights=weights)
        return {
            "min": lows.min(0).tolist(),
            "max": highs.max(0).tolist(),
            "mean": mean.tolist(),
            "std": std.tolist(),
            "count": [int(counts.sum())],
            **{
                f"q{n:02d}": each.tolist()
                for n, each in zip(_PERCENTILES, percentiles, strict=True)
            },
        }


def _check_fits(block: Episodes, is_first: bool) -> None:
    if not block.ordered:
        raise UserError(
            "LeRobot holds whole episodes, and these are single transitions. Write parquet."
        )
    if is_first and block.has_final_obs.any():
        warn("LeRobot has no place for an episode's final observation, so that is left out.")


def _fps_of(block: Episodes) -> float:
    for column in block.columns.values():
        if isinstance(column, VideoFrames) and isinstance(column.videos[0], VideoFile):
            fps = column.videos[0].fps
            return int(fps) if fps == int(fps) else fps
    times = block.columns.get("timestamp")
    if not isinstance(times, np.ndarray) or times.dtype.kind != "f" or block.lengths[0] < 2:
        return _USUAL_FPS
    seconds = float(np.ptp(times[: block.lengths[0]]))
    fps = float(f"{(block.lengths[0] - 1) / seconds:.4g}") if seconds > 0 else _USUAL_FPS
    return int(fps) if fps == int(fps) else fps


def _task_texts(block: Episodes) -> list[str]:
    """Each step's task, from the first likely column that is text."""
    observed = column_names.under("obs", block.specs)
    for name in ("task", "language_instruction", "obs/task", *observed):
        if block.specs.get(name) == TEXT_SPEC:
            return list(_by_step(block, name).to_pylist())
    return [""] * block.steps


def _by_step(block: Episodes, name: str) -> Column:
    column = block.columns[name]
    if column_names.root(name) == "obs":
        column = cols.take(column, block.obs_rows)
    return column if isinstance(column, VideoFrames) else cols.unpacked(column)


def _logged_columns(block: Episodes) -> Columns:
    columns = {}
    for name, spec in block.specs.items():
        is_encoded_array = spec.encoding and spec.shape and not _fits_png(spec)
        is_unfit = spec.encoding == "bytes" or is_encoded_array
        if is_unfit and column_names.root(name) in ("obs", "action"):
            raise UserError(f"LeRobot cannot hold '{name}', which is {spec}. Write parquet.")
        if is_unfit or (name == "task" and spec == TEXT_SPEC):
            continue
        column = _by_step(block, name)
        is_raw_picture = _fits_png(spec) and isinstance(column, np.ndarray)
        columns[_key_of(name, spec)] = images.encode(column) if is_raw_picture else column
    return columns


def _fits_png(spec: Spec) -> bool:
    """Whether it can be stored as PNG, as LeRobot reads it."""
    return spec.is_channels_last_image and spec.dtype == "uint8" and spec.shape[2:] != (2,)


def _key_of(name: str, spec: Spec) -> str:
    """A column's key in LeRobot, which allows no slash and finds cameras by `observation.image`."""
    if name == "obs":
        return "observation.image" if _fits_png(spec) else "observation.state"
    key = name.replace("/", ".")
    if column_names.root(name) in ("action", "reward"):
        return "next.reward" if name == "reward" else key
    if column_names.root(name) != "obs":
        would_be_read = (
            _fits_png(spec) or roles.role_named(key.partition(".")[0]) or key in ("success", "task")
        )
        return EXTRA + key if would_be_read else key
    is_named_as_camera = key.startswith("obs.image")
    prefix = "observation.images" if _fits_png(spec) and not is_named_as_camera else "observation"
    return prefix + key.removeprefix("obs")


def _feature(spec: Spec) -> dict[str, Any]:
    if spec.encoding == "image":
        shape = [*spec.shape, 1][:3]
        return {"dtype": "image", "shape": shape, "names": _AXES}
    dtype = "string" if spec.encoding else spec.dtype
    return {"dtype": dtype, "shape": list(spec.shape) or [1], "names": None}


def _to_arrow(column: Column) -> pa.Array:
    if not isinstance(column, np.ndarray):
        if pa.types.is_large_string(column.type):
            return column.cast(pa.string())
        parts = [column.cast(pa.binary()), pa.nulls(len(column), pa.string())]
        return pa.StructArray.from_arrays(parts, fields=list(_IMAGE))
    array = pa.array(column.ravel())
    # LeRobot stores a vector of one number as that number.
    if column.shape[1:] == (1,):
        return array
    for size in reversed(column.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def _as_parquet(table: pa.Table) -> bytes:
    stream = io.BytesIO()
    pq.write_table(table, stream)
    return stream.getvalue()
