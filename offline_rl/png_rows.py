"""Decodes many small 8-bit PNGs at once, in well under half the time that libpng takes for each."""

import os
import threading

import numba
import numpy as np
from isal import isal_zlib

from offline_rl.specs import Array

# After the 33 bytes of signature and header: the data chunk's length, its name, and its content.
_NAME, _CONTENT = 37, 41
# The data chunk's CRC, and the end chunk.
_TRAILER = 16
_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
# Threads that inflate at once spend their time handing the GIL back and forth.
_inflating = threading.Lock()


def decode_into(like: bytes, frames: list[bytes], pixels: Array) -> bool:
    """False if any frame is not a sound PNG with the header of `like` and one data chunk.

    zlib's own checksum covers the pixels.
    """
    header, height = like[:33], pixels.shape[1]
    depth, colour, interlaced = header[24], header[25], header[28]
    if depth != 8 or interlaced or _CHANNELS.get(colour) != pixels[0, 0, 0].size:
        return False
    size, rows = pixels[0].size + height, []
    try:
        with _inflating:
            for frame in frames:
                if (
                    frame[:33] != header
                    or frame[_NAME:_CONTENT] != b"IDAT"
                    or frame[-8:-4] != b"IEND"
                ):
                    return False
                stream = isal_zlib.decompressobj()
                rows.append(stream.decompress(frame[_CONTENT:-_TRAILER], size + 1))
                if len(rows[-1]) != size or not stream.eof:
                    return False
    except isal_zlib.error:  # type: ignore[misc]
        return False
    filtered = np.frombuffer(b"".join(rows), np.uint8).reshape(len(frames), height, -1)
    return bool(_unfilter(filtered, pixels.reshape(len(frames), height, -1), _CHANNELS[colour]))


@numba.njit(nogil=True, cache=os.access(os.path.dirname(__file__), os.W_OK))
def _unfilter(filtered: Array, pixels: Array, channels: int) -> bool:
    """Section 9 of the PNG specification. Each row starts with the number of its filter."""
    count, height, width = pixels.shape
    above = np.empty(width, np.uint8)
    for image in range(count):
        above[:] = 0
        for y in range(height):
            kind = filtered[image, y, 0]
            if kind > 4:
                return False
            if kind in (0, 2):
                kept = np.uint8(kind == 2)
                for x in range(width):
                    above[x] = filtered[image, y, x + 1] + kept * above[x]
            for channel in range(channels if kind in (1, 3, 4) else 0):
                left = corner = np.int64(0)
                # Unsigned, so that Numba makes no check for negative indices.
                for x in range(np.uint32(channel), np.uint32(width), np.uint32(channels)):
                    up, guess = np.int64(above[x]), left
                    if kind == 3:
                        guess = (left + up) >> 1
                    elif kind == 4 and up != corner:
                        to_left, to_up = abs(up - corner), abs(left - corner)
                        to_corner = abs(left + up - 2 * corner)
                        if to_left > to_up or to_left > to_corner:
                            guess = up if to_up <= to_corner else corner
                    left, corner = (guess + np.int64(filtered[image, y, x + 1])) & 255, up
                    above[x] = left
            for x in range(width):
                pixels[image, y, x] = above[x]
    return True
