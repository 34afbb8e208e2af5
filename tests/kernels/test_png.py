import struct
import zlib

import imagecodecs
import numpy as np
import pyarrow as pa
import pytest

from offline_rl.core import images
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
