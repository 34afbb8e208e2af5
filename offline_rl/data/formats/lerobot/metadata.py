"""The `meta` folder of a LeRobot dataset: its features, its tasks, and where each episode lies."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple, NotRequired

import pyarrow as pa
import pyarrow.parquet as pq
from annotated_types import Interval
from typing_extensions import TypedDict

from offline_rl.core import documents, limits
from offline_rl.core.documents import Count, Positive
from offline_rl.core.errors import DataError, MalformedError
from offline_rl.core.specs import Shape
from offline_rl.data.bad_records import BadRecordError, parsing
from offline_rl.data.storage.files import File

INFO = "meta/info.json"
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_FIELD = re.compile(r"\{(\w+)(?::0?(\d{1,2})d)?\}")


class _Feature(TypedDict):
    dtype: str
    shape: NotRequired[Shape | None]
    info: NotRequired[dict[str, Any] | None]
    video_info: NotRequired[dict[str, Any] | None]


class _Info(TypedDict):
    fps: Annotated[float, Interval(gt=0, lt=1e9)]
    features: dict[str, _Feature]
    data_path: str
    video_path: NotRequired[str | None]
    chunks_size: NotRequired[Positive]
    splits: NotRequired[dict[str, str] | None]
    total_episodes: NotRequired[Count | None]


class Clip(NamedTuple):
    """One camera's frames for one episode."""

    path: str
    # In version 3, a video holds several episodes.
    start_seconds: float = 0


class EpisodePlace(NamedTuple):
    """The files that hold one episode's rows and frames."""

    number: int
    length: int
    table_path: str
    clips: Mapping[str, Clip]


@dataclasses.dataclass(frozen=True)
class Metadata:
    # The dataset's folder, for messages.
    name: str
    fps: float
    features: Mapping[str, Mapping[str, Any]]
    tasks: Mapping[int, str]
    episodes: list[EpisodePlace]
    # The total length of all the listed episodes.
    steps: int
    splits: Mapping[str, str]
    declared_episodes: int | None

    def of_type(self, *dtypes: str) -> list[str]:
        return [key for key, feature in self.features.items() if feature["dtype"] in dtypes]


def read_info(file: File) -> dict[str, Any] | None:
    """The content of `info.json`, or None if the file is not LeRobot's."""
    with parsing(file.name, "LeRobot's description of a dataset"):
        content = file.read_metadata()
        if b"codebase_version" not in content:
            return None
        info: dict[str, Any] = documents.from_json(dict[str, Any], content)
    if info.get("storage_format", "parquet") != "parquet":
        raise DataError(
            f"{file.name}: the dataset is stored as {info['storage_format']!r}, which is not read. "
            "Export it with LeRobot as Parquet and video."
        )
    if info.get("codebase_version") not in _VERSIONS:
        raise DataError(
            f"{file.name}: LeRobot's format {info.get('codebase_version')!r} is not read, only "
            f"{', '.join(_VERSIONS)}. Convert the dataset with LeRobot's own scripts."
        )
    return info


def read(info: Mapping[str, Any], files: Mapping[str, File]) -> Metadata:
    name = files[INFO].name.removesuffix(f"/{INFO}")
    with parsing(files[INFO].name, "LeRobot's description of a dataset"):
        info = documents.checked(_Info, info)
    features = info["features"]
    videos = [key for key, feature in features.items() if feature["dtype"] == "video"]
    is_v3 = info["codebase_version"] == "v3.0"
    listing = "meta/episodes/" if is_v3 else "meta/episodes.jsonl"
    place_of = _place_in_v3 if is_v3 else _place_in_v2
    episodes = []
    for path, file in files.items():
        if path.startswith(listing) and path.endswith((".parquet", ".jsonl")):
            try:
                with parsing(file.name, "LeRobot's list of episodes"):
                    episodes += [place_of(row, info, videos) for row in _rows(file)]
            except BadRecordError as error:
                raise DataError(
                    f"{error.problem}. A recording that was interrupted leaves it so. To read the "
                    f"steps without the cameras, name the folder {name}/data."
                ) from error
    if not episodes:
        raise DataError(f"{name} has no episodes in {listing}. Name the whole dataset's folder.")
    if len({episode.number for episode in episodes}) < len(episodes):
        raise DataError(f"{name}: {listing} lists an episode twice. Repair the dataset.")
    episodes.sort(key=lambda episode: episode.number)
    if is_v3:
        episodes = _in_their_real_tables(episodes, files)
    splits = info.get("splits") or {}
    steps = sum(episode.length for episode in episodes)
    declared = info.get("total_episodes")
    return Metadata(name, info["fps"], features, _tasks(files), episodes, steps, splits, declared)


def _place_in_v2(
    row: Mapping[str, Any], info: Mapping[str, Any], videos: list[str]
) -> EpisodePlace:
    number = int(row["episode_index"])
    fields = {"episode_index": number, "episode_chunk": number // info.get("chunks_size", 1000)}
    clips = {key: Clip(_filled(info["video_path"], video_key=key, **fields)) for key in videos}
    return EpisodePlace(number, int(row["length"]), _filled(info["data_path"], **fields), clips)


def _place_in_v3(
    row: Mapping[str, Any], info: Mapping[str, Any], videos: list[str]
) -> EpisodePlace:
    def path(template: str, prefix: str, **fields: str) -> str:
        numbers = {name: int(row[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        return _filled(info[template], **numbers, **fields)

    clips = {
        key: Clip(
            path("video_path", f"videos/{key}", video_key=key),
            float(row[f"videos/{key}/from_timestamp"]),
        )
        for key in videos
        if f"videos/{key}/file_index" in row
    }
    return EpisodePlace(
        int(row["episode_index"]), int(row["length"]), path("data_path", "data"), clips
    )


def _in_their_real_tables(
    episodes: list[EpisodePlace], files: Mapping[str, File]
) -> list[EpisodePlace]:
    """Sets each episode's `table_path` to a table whose footer says that it has the episode.

    LeRobot never looks at the listed `data/file_index`, so stale ones get published.
    """
    tables = [path for path in files if path.startswith("data/") and path.endswith(".parquet")]
    spans = {path: _episodes_in(files[path]) for path in tables}
    places = []
    for episode in episodes:
        likely_first = itertools.chain([episode.table_path], tables)
        holders = (path for path in likely_first if episode.number in spans.get(path, ()))
        places.append(episode._replace(table_path=next(holders, episode.table_path)))
    return places


def _episodes_in(table: File) -> range:
    """The range of episode numbers in the table's footer. Empty if that cannot be read."""
    with contextlib.suppress(BadRecordError), parsing(table.name, "a footer"), table.open() as file:
        footer = pq.read_metadata(file)
        column = [each.path for each in footer.schema].index("episode_index")
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        spans = [group.column(column).statistics for group in groups]
        return range(min(each.min for each in spans), max(each.max for each in spans) + 1)
    return range(0)


def _filled(template: str, **fields: Any) -> str:
    """Fills in a path template. `str.format` would let the template look into objects."""
    return _FIELD.sub(lambda field: str(fields[field[1]]).zfill(int(field[2] or 0)), template)


def _tasks(files: Mapping[str, File]) -> dict[int, str]:
    file = files.get("meta/tasks.parquet") or files.get("meta/tasks.jsonl")
    if file is None:
        return {}
    tasks = {}
    with parsing(file.name, "LeRobot's list of tasks"):
        for row in _rows(file):
            # In Parquet, the text is a pandas index, under whatever name that had.
            texts = [value for value in row.values() if isinstance(value, str)]
            if not texts:
                raise MalformedError(f"task {row['task_index']} has no text")
            tasks[int(row["task_index"])] = row.get("task", texts[0])
    return tasks


def _rows(file: File) -> Iterator[dict[str, Any]]:
    with file.open() as stream:
        if file.path.endswith(".jsonl"):
            yield from (json.loads(line) for line in stream if line.strip())
            return
        table = pq.ParquetFile(stream)
        if table.metadata.num_rows > limits.LISTED_EPISODES:
            raise MalformedError(f"it is past the limit of {limits.LISTED_EPISODES:,} rows")
        schema: pa.Schema = table.schema_arrow
        # About a hundred columns are statistics, which are often wrong.
        columns = [name for name in schema.names if not name.startswith("stats/")]
        yield from table.read(columns).to_pylist()
