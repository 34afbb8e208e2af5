import struct

import numpy as np
import pytest

from offline_rl.core.errors import DataError
from offline_rl.data.formats.tfrecord import tf_example
from offline_rl.data.formats.tfrecord.example_rows import ExampleRows


def test_example_rows_hold_what_protobuf_parses():
    rng = np.random.default_rng(0)
    records = [
        {
            "n": rng.choice([0, 1, -1, 300, -(2**63), 2**63 - 1]),
            "x": np.float32(rng.choice([0, rng.normal()])),
            "nx": [rng.bytes(rng.choice([0, 5, 300])) for _ in range(3)],
            **({"rare": np.arange(4)} if index % 7 == 0 else {}),
        }
        for index in range(50)
    ]
    rows = ExampleRows([tf_example.serialize(record) for record in records])
    assert rows.integers("n").tolist() == [record["n"] for record in records]
    assert rows.floats("x").tolist() == [record["x"] for record in records]
    assert rows.byte_strings("nx", 3).to_pylist() == [record["nx"] for record in records]
    assert rows.having("rare").tolist() == ["rare" in record for record in records]
    assert not rows.having("absent").any()


def test_example_rows_read_numbers_that_are_not_packed():
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    integer = field(1, b"n") + field(2, field(3, b"\x08\x07"))
    real = field(2, field(2, b"\x0d" + struct.pack("<f", 1.5))) + field(1, b"x")
    payload = field(1, field(1, integer) + field(1, real))
    assert tf_example.column(tf_example.parse(payload), "x").tolist() == [1.5]
    rows = ExampleRows([payload])
    assert (rows.integers("n").tolist(), rows.floats("x").tolist()) == ([7], [1.5])


@pytest.mark.parametrize("odd", [{}, {"n": np.arange(2)}, {"n": np.arange(0)}, {"n": 1.0}])
def test_example_rows_refuse_a_row_without_exactly_one_value(odd):
    rows = ExampleRows([tf_example.serialize(record) for record in ({"n": 1}, odd, {"n": 2})])
    with pytest.raises((DataError, ValueError)):
        rows.integers("n")


def test_example_rows_refuse_a_record_that_is_cut_off():
    whole = tf_example.serialize({"n": 1, "frames": [b"abc" * 50]})
    for size in range(1, len(whole)):
        with pytest.raises(ValueError, match="past the end"):
            ExampleRows([whole[:size], whole])
