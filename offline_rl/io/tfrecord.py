"""TFRecord framing and `tf.train.Example`, without TensorFlow."""

import io
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

import google_crc32c
import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from offline_rl import limits
from offline_rl.columns import Column
from offline_rl.episodes import Episodes
from offline_rl.errors import DataError
from offline_rl.io.files import File
from offline_rl.io.pieces import (
    BadRecordError,
    Block,
    Note,
    ReadOptions,
    reading,
    skip_or_raise,
    with_origin,
)

# A protobuf map from names to `Feature` messages.
Features = Mapping[str, Any]
# Ours: set to 0 where a layout has room for a final observation that the data lacks.
FINAL_OBS_KNOWN = "final_obs_known"
_HEADER = struct.Struct("<QI")


def _example_class() -> Any:
    """The messages of TensorFlow's example.proto, in a pool that cannot clash with its own."""
    field = descriptor_pb2.FieldDescriptorProto
    many, one = field.LABEL_REPEATED, field.LABEL_OPTIONAL
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    kinds = {"bytes": field.TYPE_BYTES, "float": field.TYPE_FLOAT, "int64": field.TYPE_INT64}
    for number, (kind, code) in enumerate(kinds.items(), 1):
        values = file.message_type.add(name=f"{kind.title()}List")
        values.field.add(name="value", number=1, label=many, type=code)
        feature.field.add(
            name=f"{kind}_list", number=number, label=one, type_name=values.name, oneof_index=0
        )
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, label=one, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, label=one, type_name="Feature")
    features.field.add(name="feature", number=1, label=many, type_name="FeatureEntry")
    example = file.message_type.add(name="Example")
    example.field.add(name="features", number=1, label=one, type_name="Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_class()


def parse(payload: bytes) -> Features:
    features: Features = _Example.FromString(payload).features.feature
    return features


def column(features: Features, name: str) -> Column:
    """A feature's list, as int64, float32 or bytes."""
    if name not in features:
        raise DataError(f"expected the feature '{name}', but found {sorted(features)}")
    feature = features[name]
    kind = feature.WhichOneof("kind") or "float_list"
    found = getattr(feature, kind).value
    if kind == "bytes_list":
        return pa.array(found[:], pa.large_binary())
    return np.array(found, np.int64 if kind == "int64_list" else np.float32)


def serialize(features: Mapping[str, Any]) -> bytes:
    """An Example from arrays of numbers and lists of bytes."""
    example = _Example()
    for name, found in features.items():
        feature = example.features.feature[name]
        if isinstance(found, list):
            feature.bytes_list.value.extend(found)
        elif (array := np.ravel(found)).dtype.kind == "f":
            feature.float_list.value.extend(array.tolist())
        else:
            feature.int64_list.value.extend(array.astype(np.int64).tolist())
    return bytes(example.SerializeToString(deterministic=True))


def _crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_tfrecord(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == _crc(head[:8])


def write(stream: IO[bytes] | io.BufferedIOBase, payload: bytes) -> None:
    header = _HEADER.pack(len(payload), _crc(struct.pack("<Q", len(payload))))
    stream.write(header + payload + struct.pack("<I", _crc(payload)))


def payloads(file: File, options: ReadOptions) -> Iterator[tuple[int, bytes] | Note]:
    """Each record's number and content, with both of its CRCs checked."""
    with file.open() as stream:
        for number in itertools.count(1):
            try:
                payload, intact = _next_payload(stream)
            except StopIteration:
                return
            except Exception as error:
                # Without a sound length, the next record cannot be found.
                problem = f"{file.name}, record {number}: {error}; nothing after it can be read"
                yield skip_or_raise(BadRecordError(problem), options)
                return
            if intact:
                yield number, payload
            else:
                problem = f"{file.name}, record {number}: the content does not match its CRC"
                yield skip_or_raise(BadRecordError(problem), options)


def _next_payload(stream: IO[bytes]) -> tuple[bytes, bool]:
    header = stream.read(_HEADER.size)
    if not header:
        raise StopIteration
    if len(header) < _HEADER.size:
        raise EOFError("the file is cut off")
    length, length_crc = _HEADER.unpack(header)
    if length_crc != _crc(header[:8]):
        raise ValueError("the record's length does not match its CRC")
    if length > limits.RECORD_BYTES:
        raise ValueError(f"{length:,} bytes is past the limit of {limits.RECORD_BYTES:,} a record")
    payload, crc = stream.read(length), stream.read(4)
    if len(crc) < 4:
        raise EOFError("the file is cut off")
    return payload, int.from_bytes(crc, "little") == _crc(payload)


def batched(
    records: Iterable[tuple[int, bytes] | Note], size: int
) -> Iterator[dict[int, bytes] | Note]:
    """Runs of records of about `size` bytes, by number, with notes in their places between."""
    pending: dict[int, bytes] = {}
    pending_bytes = 0
    for record in records:
        if not isinstance(record, Note):
            pending[record[0]] = record[1]
            pending_bytes += len(record[1])
        if pending and (isinstance(record, Note) or pending_bytes >= size):
            yield pending
            pending, pending_bytes = {}, 0
        if isinstance(record, Note):
            yield record
    if pending:
        yield pending


def read_episodes(
    file: File,
    records: Iterable[tuple[int, bytes] | Note],
    to_episode: Callable[[Features, int], Episodes],
    options: ReadOptions,
) -> Iterator[Block]:
    """For the layouts that have one episode a record."""
    label = f"{file.name}, record"
    for record in records:
        if isinstance(record, Note):
            yield record
            continue
        number, payload = record
        try:
            with reading(f"{label} {number}", "an episode like the file's first"):
                episode = with_origin(to_episode(parse(payload), number), label, number)
        except BadRecordError as error:
            yield skip_or_raise(error, options)
        else:
            yield episode
