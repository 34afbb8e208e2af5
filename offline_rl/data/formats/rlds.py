"""RLDS folders that TFDS prepared, as TFRecord or ArrayRecord shards."""

import dataclasses
import functools
import json
import math
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import json_format

from offline_rl.core import column_names, limits
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, MalformedError, import_extra, warn
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.containers import packed, tf_example, tfrecord
from offline_rl.data.formats.base import Format
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles, values

MARKERS = ("features.json", "dataset_info.json")


@dataclasses.dataclass(frozen=True)
class _Leaf:
    shape: tuple[int, ...] = ()
    dtype: str = "int64"
    encoding: str = "none"


class RLDS(Format):
    """A folder that TFDS prepared."""

    name = "rlds"
    folder_marker = MARKERS[0]

    def folder_slices(
        self, files: Mapping[str, File], options: ReadOptions
    ) -> list[FileSlice] | None:
        return pieces(files, options) if set(MARKERS) <= set(files) else None


def pieces(files: Mapping[str, File], options: ReadOptions) -> list[FileSlice]:
    """`files` is the folder's content, by path within it."""
    features, info_file = (files[name] for name in MARKERS)
    folder = posixpath.dirname(features.name)
    with parsing(features.name, "a TFDS description of RLDS steps"):
        leaves = _step_leaves(features.read(limits.RECORD_BYTES))
    with parsing(info_file.name, "TFDS dataset information"):
        info = json.loads(info_file.read(limits.RECORD_BYTES))
        declared = {split["name"]: len(split.get("shardLengths", [])) for split in info["splits"]}
    if options.split not in (None, *declared):
        raise DataError(f"{folder} has no split {options.split!r}. Choose one of {list(declared)}.")
    splits = [options.split] if options.split else ["train"] if "train" in declared else declared
    pattern = re.compile(rf".*-({'|'.join(map(re.escape, splits))})\.(tfrecord|array_record).*")
    shards = [(file, hit[2]) for name, file in files.items() if (hit := pattern.fullmatch(name))]
    expected = sum(declared[split] for split in splits)
    if not shards:
        raise DataError(
            f"{folder} describes {expected} shards, but holds none of them. Copy the shards there."
        )
    if len(shards) < expected:
        warn(f"{folder} holds only {len(shards)} of its {expected} shards.")
    sources = roles.resolve(list(leaves), options.columns, features.name)
    to_episode = functools.partial(_to_episode, leaves, sources)
    return [
        FileSlice(
            file.name, "rlds", file.size, functools.partial(_read, file, kind, to_episode), True
        )
        for file, kind in shards
    ]


def _step_leaves(description: bytes) -> dict[str, _Leaf]:
    # Only TFDS's message types are used: its feature classes would import what the file names.
    from tensorflow_datasets.core.proto import feature_pb2

    top = json_format.Parse(description, feature_pb2.Feature(), ignore_unknown_fields=True)
    if "steps" not in top.features_dict.features:
        raise MalformedError("expected a 'steps' feature, as TFDS 4.5 and later describe it")
    return _leaves("", top.features_dict.features["steps"].sequence.feature)


def _leaves(name: str, feature: Any) -> dict[str, _Leaf]:
    column_names.check_nesting(name)
    kind = feature.WhichOneof("content")
    if kind == "features_dict":
        children = sorted(feature.features_dict.features.items())
        return {
            path: leaf
            for key, child in children
            for path, leaf in _leaves(f"{name}/{key}" if name else key, child).items()
        }
    if kind == "tensor" and -1 not in feature.tensor.shape.dimensions:
        tensor = feature.tensor
        return {
            name: _Leaf(tuple(tensor.shape.dimensions), tensor.dtype, tensor.encoding or "none")
        }
    if kind == "sequence" and feature.sequence.length > 0:
        inner = _leaves(name, feature.sequence.feature).items()
        length = feature.sequence.length
        return {p: dataclasses.replace(leaf, shape=(length, *leaf.shape)) for p, leaf in inner}
    simple = {"image": _Leaf(dtype="image"), "text": _Leaf(dtype="string"), "class_label": _Leaf()}
    if kind not in simple:
        warn(f"The RLDS feature '{name}' is left out: it has no fixed shape.")
    return {name: simple[kind]} if kind in simple else {}


def _read(file: File, kind: str, to_episode: Any, options: ReadOptions) -> Iterator[Block]:
    records = tfrecord.payloads(file, options) if kind == "tfrecord" else _array_records(file)
    return tfrecord.read_episodes(file, records, to_episode, options)


def _array_records(file: File) -> Iterator[tuple[int, bytes]]:
    module = import_extra("array_record.python.array_record_module", "array-record")
    with parsing(file.name, "a whole ArrayRecord file"), file.on_disk() as path:
        reader = module.ArrayRecordReader(path)
        if not reader.ok():
            reader.close()
        for index in range(reader.num_records()):
            yield index + 1, reader.read([index])[0]
        reader.close()


def _to_episode(
    leaves: dict[str, _Leaf], sources: roles.Sources, features: tf_example.Features, number: int
) -> Episodes:
    """N rows make N-1 steps: the last row gives only the final observation."""
    rows = len(tf_example.column(features, "steps/is_first"))
    columns = {}
    for ours, theirs in sources.items():
        parts = [
            _column(features, name, leaves[name], rows) for name in roles.used(sources, [ours])
        ]
        columns[ours] = parts[0] if isinstance(theirs, str) else np.column_stack(parts)
    terminated = "is_terminal" in columns and bool(columns["is_terminal"][-1])
    kept = {
        name: column if column_names.root(name) == "obs" else cols.take(column, slice(0, rows - 1))
        for name, column in columns.items()
        if name not in ("is_first", "is_last", "is_terminal")
        and (not isinstance(column, np.ndarray) or column.size)
    }
    if "reward" in kept:
        kept["reward"] = values.to_scalars(kept["reward"])
    return Episodes.single(kept, number - 1, terminated, truncated=not terminated)


def _column(features: tf_example.Features, name: str, leaf: _Leaf, rows: int) -> Column:
    flat = tf_example.column(features, f"steps/{name}")
    size = math.prod(leaf.shape)
    if leaf.dtype in ("image", "string"):
        flat = flat.cast(pa.large_string()) if leaf.dtype == "string" and _is_text(flat) else flat
        return pa.FixedSizeListArray.from_arrays(flat, size) if size > 1 else flat
    dtype = packed.plain_dtype(leaf.dtype)
    if leaf.encoding != "none":
        if rows * size * dtype.itemsize > limits.DECOMPRESSED_BYTES:
            raise MalformedError(
                f"'{name}' expands past the limit of {limits.DECOMPRESSED_BYTES:,} bytes"
            )
        chunks = flat.to_pylist()
        if leaf.encoding == "zlib":
            chunks = [zlib.decompressobj().decompress(c, size * dtype.itemsize + 1) for c in chunks]
        flat = np.frombuffer(b"".join(chunks), dtype)
    if len(flat) != rows * size:
        raise MalformedError(
            f"expected {rows} x {size} values in 'steps/{name}', but found {len(flat)}"
        )
    return flat.astype(dtype).reshape(rows, *leaf.shape)


def _is_text(column: pa.Array) -> bool:
    """TensorFlow's strings are any bytes."""
    try:
        column.cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True
