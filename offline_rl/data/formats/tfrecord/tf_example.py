"""`tf.train.Example` messages, without TensorFlow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from offline_rl.core.columns import Column
from offline_rl.core.errors import MalformedError

# A protobuf map from names to `Feature` messages.
Features = Mapping[str, Any]
# A feature that we add, with the value 0, when the final observation written is a placeholder.
FINAL_OBS_KNOWN = "final_obs_known"


def _example_class() -> Any:
    """The messages of TensorFlow's example.proto, in a pool that cannot clash with its own."""
    field = descriptor_pb2.FieldDescriptorProto
    many = field.LABEL_REPEATED
    one = field.LABEL_OPTIONAL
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
        raise MalformedError(f"expected the feature '{name}', but found {sorted(features)}")
    feature = features[name]
    kind = feature.WhichOneof("kind") or "float_list"
    values = getattr(feature, kind).value[:]
    if kind == "bytes_list":
        return pa.array(values, pa.large_binary())
    return np.array(values, np.int64 if kind == "int64_list" else np.float32)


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
