import struct
import zlib

import imagecodecs
import numpy as np
import pyarrow as pa
import pytest

from offline_rl import images, png_rows


def png(rng, channels, filters=range(5)):
    """Random residuals under random filters, so every branch of every filter is taken."""
    rows = rng.choice([0, 0, 1, 2, 128, 255], (9, 1 + 7 * channels)).astype(np.uint8)
    rows[:, 0] = rng.choice(filters, 9)
    header = struct.pack(">IIBBBBB", 7, 9, 8, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"
    return images.PNG + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def decode(frames):
    column = pa.array(frames, pa.large_binary())
    return images.decode(column, images.image_spec(column))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_runs_of_pngs_decode_as_libpng_does(channels):
    rng = np.random.default_rng(channels)
    frames = [png(rng, channels) for _ in range(200)]
    expected = np.stack([imagecodecs.png_decode(frame) for frame in frames])
    found = np.empty_like(expected)
    assert png_rows.decode_into(frames[0], frames, found)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(decode(frames), expected)


@pytest.mark.parametrize("damage", ["bit", "cut", "filter", "size"])
def test_a_bad_frame_in_a_run_is_named(damage):
    rng = np.random.default_rng(0)
    frames = [png(rng, 1) for _ in range(40)]
    flipped = frames[33][:55] + bytes([frames[33][55] ^ 4]) + frames[33][56:]
    frames[33] = {
        "bit": flipped,
        "cut": frames[33][:60],
        "filter": png(rng, 1, [7]),
        "size": png(rng, 3),
    }[damage]
    with pytest.raises(images.BadRowError) as caught:
        decode(frames)
    assert caught.value.row == 33
