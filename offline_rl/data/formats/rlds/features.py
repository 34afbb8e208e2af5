"""RLDS episodes: one `tf.train.Example` each, whose features TFDS's `features.json` describes."""

import dataclasses
import math
import zlib
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import json_format

from offline_rl.core import column_names, images, limits
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import MalformedError, warn
from offline_rl.core.specs import Array
from offline_rl.data.formats.tfrecord import tf_example
from offline_rl.data.tables import packed, roles, scalars

MARKS = ("is_first", "is_last", "is_terminal")


@dataclasses.dataclass(frozen=True)
class Leaf:
    """How one step's value of a feature is stored."""

    shape: tuple[int, ...] = ()
    # NumPy's name, or `image`, `float image` or `string`.
    dtype: str = "int64"
    encoding: str = "none"


def described_leaves(description: bytes) -> tuple[dict[str, Leaf], dict[str, Leaf]]:
    """The features of each step, and those of the whole episode."""
    # Only TFDS's message types are used: its feature classes would import what the file names.
    from tensorflow_datasets.core.proto import feature_pb2

    top = json_format.Parse(description, feature_pb2.Feature(), ignore_unknown_fields=True)
    if "steps" not in top.features_dict.features:
        raise MalformedError("expected a 'steps' feature, as TFDS 4.5 and later describe it")
    of_steps = _leaves("", top.features_dict.features["steps"].sequence.feature)
    del top.features_dict.features["steps"]
    return of_steps, _leaves("", top)


def _leaves(name: str, feature: Any) -> dict[str, Leaf]:
    column_names.check_nesting(name)
    match feature.WhichOneof("content"):
        case "features_dict":
            leaves: dict[str, Leaf] = {}
            for key, child in sorted(feature.features_dict.features.items()):
                leaves |= _leaves(f"{name}/{key}" if name else key, child)
            return leaves
        case "tensor" if -1 not in feature.tensor.shape.dimensions:
            tensor = feature.tensor
            shape = tuple(tensor.shape.dimensions)
            return {name: Leaf(shape, tensor.dtype, tensor.encoding or "none")}
        case "sequence" if feature.sequence.length > 0:
            return {
                path: dataclasses.replace(leaf, shape=(feature.sequence.length, *leaf.shape))
                for path, leaf in _leaves(name, feature.sequence.feature).items()
            }
        case "image":
            dtype = "float image" if feature.image.dtype == "float32" else "image"
            return {name: Leaf(dtype=dtype)}
        case "text":
            return {name: Leaf(dtype="string")}
        case "class_label":
            return {name: Leaf()}
    warn(f"The RLDS feature '{name}' is left out: it has no fixed shape.")
    return {}


@dataclasses.dataclass(frozen=True)
class EpisodeParser:
    """Turns a record's features into one episode."""

    leaves: dict[str, Leaf]
    sources: roles.Sources
    # The episode's own features, each with its name in the record, by the name of its column.
    of_episode: dict[str, tuple[str, Leaf]]
    # `keep` makes the last row a step, and `drop` leaves its reward out.
    suspect_rows: str

    def __call__(self, features: tf_example.Features, number: int) -> Episodes:
        rows = len(tf_example.column(features, "steps/is_first"))
        columns = {}
        for ours, theirs in self.sources.items():
            parts = [
                _column(features, f"steps/{name}", self.leaves[name], rows)
                for name in roles.names_of(theirs)
            ]
            columns[ours] = parts[0] if isinstance(theirs, str) else np.column_stack(parts)
        for ours, (name, leaf) in self.of_episode.items():
            if name in features:
                columns[ours] = cols.take(_column(features, name, leaf, 1), np.zeros(rows, int))
        terminated = "is_terminal" in columns and bool(columns["is_terminal"][-1])
        # By the standard, the last row gives only the final observation.
        steps = rows if self.suspect_rows == "keep" else rows - 1
        if "reward" in columns:
            columns["reward"] = scalars.to_scalars(columns["reward"])
            # Many datasets put the reward for success in that row. It goes to the step before it.
            if self.suspect_rows == "auto" and steps:
                columns["reward"][-2] += np.nan_to_num(columns["reward"][-1])

        kept = {}
        for name, column in columns.items():
            is_empty = isinstance(column, np.ndarray) and not math.prod(column.shape[1:])
            if name in MARKS or is_empty:
                continue
            is_obs = column_names.root(name) == "obs"
            kept[name] = column if is_obs else cols.take(column, slice(0, steps))
        return Episodes.single(kept, number - 1, terminated, truncated=not terminated)


def _column(features: tf_example.Features, name: str, leaf: Leaf, rows: int) -> Column:
    # TFDS stores a sequence within a sequence as ragged, even if its length is fixed.
    ragged = f"{name}/ragged_flat_values"
    flat = tf_example.column(features, ragged if ragged in features else name)
    size = math.prod(leaf.shape)
    if leaf.dtype == "float image":
        pictures = _float_images(flat)
        return pictures.reshape(rows, *leaf.shape, *pictures.shape[1:])
    if leaf.dtype in ("image", "string"):
        if leaf.dtype == "string" and _is_text(flat):
            flat = flat.cast(pa.large_string())
        return pa.FixedSizeListArray.from_arrays(flat, size) if size > 1 else flat
    dtype = packed.plain_dtype(leaf.dtype)
    if leaf.encoding != "none":
        limits.check_decompressed(name, rows * size * dtype.itemsize)
        chunks = flat.to_pylist()
        if leaf.encoding == "zlib":
            most = size * dtype.itemsize + 1
            chunks = [zlib.decompressobj().decompress(chunk, most) for chunk in chunks]
        flat = np.frombuffer(b"".join(chunks), dtype)
    if len(flat) != rows * size:
        raise MalformedError(f"expected {rows} x {size} values in '{name}', but found {len(flat)}")
    return flat.astype(dtype).reshape(rows, *leaf.shape)


def _float_images(encoded: pa.Array) -> Array:
    """TFDS stores the four bytes of each float as the four channels of a PNG."""
    spec = images.image_spec(encoded)
    limits.check_decompressed("a float image", len(encoded) * spec.nbytes)
    return images.decode(encoded, spec).view("<f4")


def _is_text(column: pa.Array) -> bool:
    """Whether it is valid UTF-8. TensorFlow's strings may be any bytes."""
    try:
        column.cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True
