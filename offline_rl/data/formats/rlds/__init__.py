"""RLDS folders that TFDS prepared, with TFRecord, ArrayRecord or Parquet shards."""

import functools
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, NotRequired, Required

import pyarrow.parquet as pq
from typing_extensions import TypedDict

from offline_rl.core import documents
from offline_rl.core.documents import Count
from offline_rl.core.errors import DataError, import_extra, warn
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats import keyed
from offline_rl.data.formats.base import Format
from offline_rl.data.formats.rlds import features
from offline_rl.data.formats.tfrecord import framing
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles

_FEATURES = "features.json"
_INFO = "dataset_info.json"
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_TEMPLATE_FIELDS = {
    "DATASET": r"[^/]*",
    "FILEFORMAT": r"(?P<format>tfrecord|array_record|parquet|riegeli)",
    "SHARD_INDEX": r"\d+",
    "NUM_SHARDS": r"\d+",
    "SHARD_X_OF_Y": r"\d+-of-\d+",
}


class _Split(TypedDict, total=False):
    name: Required[str]
    shardLengths: list[Count]
    filepathTemplate: str | None


class _Info(TypedDict):
    splits: list[_Split]
    fileFormat: NotRequired[str]


class RLDS(Format):
    """A folder that TFDS prepared."""

    name = "rlds"
    folder_marker = _FEATURES
    options = keyed.OPTIONS | {"split"}

    def folder_slices(
        self, files: Mapping[str, File], options: ReadOptions
    ) -> list[FileSlice] | None:
        if _INFO not in files:
            return None
        described = files[_FEATURES]
        with parsing(described.name, "a TFDS description of RLDS steps"):
            leaves, beside_steps = features.described_leaves(described.read_metadata())
        sources = roles.resolve(leaves, _without_loose_roles(options), described.name)
        # An episode's own features are repeated at each step. Pictures are too large for that.
        of_episode = {
            roles.extra_name(name, sources): (name, leaf)
            for name, leaf in beside_steps.items()
            if "image" not in leaf.dtype
        }
        parser = features.EpisodeParser(leaves, sources, of_episode, options.suspect_rows)
        reading = _reading(sources | {ours: name for ours, (name, _) in of_episode.items()})
        slices = []
        for file, container in _shards(files, options.split):
            read = functools.partial(_read, file, container, parser)
            slices.append(
                FileSlice(
                    file.name, self.name, file.size, read, whole_episodes=True, reading=reading
                )
            )
        return slices


def _without_loose_roles(options: ReadOptions) -> ReadOptions:
    """A record is one episode, so ambiguous names such as `is_last` or `agent` get no role."""
    return options.replace(roleless=roles.LOOSE_NAMES)


def _reading(sources: roles.Sources) -> Reading:
    used = [name for name in sources if name.partition("/")[0] in ("obs", "action", "reward")]
    extras = roles.used(sources, [name for name in sources if name not in (*used, *features.MARKS)])
    found = {name: tuple(roles.names_of(sources[name])) for name in used}
    return Reading(found, extras=tuple(extras), ends=("with its record",))


def _shards(files: Mapping[str, File], split: str | None) -> list[tuple[File, str]]:
    """The split's files, each with the name of its container format."""
    folder = posixpath.dirname(files[_INFO].name)
    with parsing(files[_INFO].name, "TFDS dataset information"):
        info = documents.from_json(_Info, files[_INFO].read_metadata())
        splits = {each["name"]: each for each in info["splits"]}
        if split not in (None, *splits):
            raise DataError(f"{folder} has no split {split!r}. Choose one of {list(splits)}.")
        if split:
            chosen = [split]
        elif "train" in splits:
            chosen = ["train"]
        else:
            chosen = list(splits)
        patterns = [_shard_pattern(splits[name]) for name in chosen]
        expected = sum(len(splits[name].get("shardLengths", [])) for name in chosen)
    shards = []
    for name, file in files.items():
        match = next(filter(None, (pattern.fullmatch(name) for pattern in patterns)), None)
        if match:
            container = match.groupdict().get("format") or info.get("fileFormat", "tfrecord")
            shards.append((file, container))
    if not shards:
        raise DataError(
            f"{folder} describes {expected} shards, but holds none of them. Copy the shards there."
        )
    if any(container == "riegeli" for _, container in shards):
        raise DataError(
            f"{folder} has Riegeli shards, which are not read. Convert them with "
            "`tfds convert_format --out_file_format tfrecord`."
        )
    if len(shards) < expected:
        warn(f"{folder} holds only {len(shards)} of its {expected} shards.")
    return shards


def _shard_pattern(split: Mapping[str, Any]) -> re.Pattern[str]:
    """The names that the split's template gives. A lone shard may lack its `-X-of-Y`."""
    template = split.get("filepathTemplate") or _USUAL_TEMPLATE
    pattern = re.escape(template).replace(re.escape("-{SHARD_X_OF_Y}"), r"(?:-\d+-of-\d+.*)?", 1)
    for field, replacement in (_TEMPLATE_FIELDS | {"SPLIT": re.escape(split["name"])}).items():
        pattern = pattern.replace(re.escape(f"{{{field}}}"), replacement, 1)
    return re.compile(pattern)


def _read(
    file: File, container: str, parser: features.EpisodeParser, options: ReadOptions
) -> Iterator[Block]:
    records: Iterator[Any]
    if container == "array_record":
        records = enumerate(_array_records(file), 1)
    elif container == "parquet":
        records = enumerate(_parquet_records(file), 1)
    else:
        records = framing.payloads(file, options)
    return framing.read_episodes(file, records, parser, options)


def _array_records(file: File) -> Iterator[bytes]:
    module = import_extra("array_record.python.array_record_module", "array-record")
    with parsing(file.name, "a whole ArrayRecord file"), file.on_disk() as path:
        reader = module.ArrayRecordReader(path)
        if not reader.ok():
            # Closing a reader that failed to open raises the cause.
            reader.close()
        for index in range(reader.num_records()):
            yield reader.read([index])[0]
        reader.close()


def _parquet_records(file: File) -> Iterator[bytes]:
    with parsing(file.name, "a Parquet file of TFDS's records"), file.open() as stream:
        for batch in pq.ParquetFile(stream).iter_batches(8, columns=["data"]):
            yield from batch["data"].to_pylist()
