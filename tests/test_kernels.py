import struct
import zlib

import imagecodecs
import numpy as np
import pyarrow as pa
import pytest
import torch

from offline_rl.connectors import Resize
from offline_rl.core import images
from offline_rl.core.errors import DataError
from offline_rl.data.containers import tf_example
from offline_rl.data.containers.example_rows import ExampleRows
from offline_rl.kernels import png as png_kernel


def png(rng, channels, width=7, filters=range(5), changes=0.7, level=6):
    """Random residuals under random filters. With few changes, the flat stretches are tried too."""
    shape = 9, 1 + width * channels
    rows = (rng.choice([1, 2, 128, 255], shape) * (rng.random(shape) < changes)).astype(np.uint8)
    rows[:, 0] = rng.choice(filters, 9)
    header = struct.pack(">IIBBBBB", width, 9, 8, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes(), level), b"IEND"
    return images.PNG + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def column(frames):
    return pa.array(frames, pa.large_binary())


def decode(frames):
    return images.decode(column(frames), images.image_spec(column(frames)))


@pytest.mark.parametrize("width", [1, 7, 16, 45])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_runs_of_pngs_decode_as_libpng_does(channels, width):
    rng = np.random.default_rng(channels)
    frames = [
        png(rng, channels, width, changes=rng.choice([0.02, 0.1, 0.7]), level=rng.choice([0, 1, 9]))
        for _ in range(300)
    ]
    expected = np.stack([imagecodecs.png_decode(frame) for frame in frames])
    found = np.empty_like(expected[5:])
    assert png_kernel.decode_into(column(frames)[5:], found) == len(found)
    np.testing.assert_array_equal(found, expected[5:])
    np.testing.assert_array_equal(decode(frames), expected)


def test_no_damage_gives_other_pixels():
    rng = np.random.default_rng(0)
    whole = png(rng, 1, 45, changes=0.1)
    cut = [whole[:size] for size in range(len(whole))]
    gaps = [whole[:size] + whole[-20:] for size in range(len(whole) - 20)]
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]
        for at in range(len(whole))
        for bit in range(8)
    ]
    pixels = np.zeros((3, 9, 45), np.uint8)
    for frame in cut + gaps + flipped:
        done = png_kernel.decode_into(column([whole, frame]), pixels[:2])
        assert done == 1 or (len(frame) == len(whole) and (pixels[1] == pixels[0]).all())
    assert not pixels[2].any()


def test_an_unusual_png_in_a_run_is_decoded_too():
    rng = np.random.default_rng(0)
    frames = [png(rng, 1) for _ in range(40)]
    expected, comment = decode(frames), b"tEXtnote\0hi"
    chunk = struct.pack(">I", len(comment) - 4) + comment + struct.pack(">I", zlib.crc32(comment))
    for index in (20, 0):
        frames[index] = frames[index][:33] + chunk + frames[index][33:]
        np.testing.assert_array_equal(decode(frames), expected)


@pytest.mark.parametrize("damage", ["bit", "cut", "filter", "size"])
def test_a_bad_frame_in_a_run_is_named(damage):
    rng = np.random.default_rng(0)
    frames = [png(rng, 1)] * 4200
    frames[4133] = {
        "bit": frames[0][:55] + bytes([frames[0][55] ^ 4]) + frames[0][56:],
        "cut": frames[0][:60],
        "filter": png(rng, 1, filters=[7]),
        "size": png(rng, 3),
    }[damage]
    with pytest.raises(images.BadRowError) as caught:
        decode(frames)
    assert caught.value.row == 4133


@pytest.mark.parametrize(
    ("before", "after"), [((84, 84), (64, 64)), ((21, 16), (9, 30)), ((8, 50), (77, 1))]
)
def test_many_pictures_are_resized_as_single_ones_are(before, after):
    pictures = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (40, 3, *before), "u1"))
    alone = torch.cat([Resize(*after)(picture[None]) for picture in pictures])
    gaps = (Resize(*after)(pictures).int() - alone).abs()
    assert gaps.max() <= 1 and gaps.float().mean() < 1e-4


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
