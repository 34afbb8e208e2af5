"""Decodes many small 8-bit PNGs in one call, without the GIL.

It reports no errors: a frame is accepted if its pixels match zlib's checksum, and all others are
left to libpng. The filters are those of the PNG specification, section 9.
"""

import ctypes

import llvmlite.binding
import numpy as np
import pyarrow as pa
from isal import igzip_lib
from numba import types

from offline_rl.kernels import Array, at, kernel
from offline_rl.kernels.wide import add_sixteen, set_word, word

# Signature and header; then the data chunk's length and name, and zlib's two bytes.
_HEADER, _NAME, _STREAM = 33, 37, 43
# zlib's checksum, the data chunk's CRC, and the end chunk.
_TRAILER = 20
_IDAT, _IEND = (int.from_bytes(name, "little") for name in (b"IDAT", b"IEND"))
_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
_SUB, _UP, _AVERAGE, _PAETH = 1, 2, 3, 4
_EACH_BYTE = 0x0101010101010101

# ISA-L's Python functions need the GIL between frames, so its C functions are called directly.
_ISAL = ctypes.CDLL(igzip_lib.__file__)
_HAS_C_FUNCTIONS = hasattr(_ISAL, "isal_inflate_stateless") and hasattr(_ISAL, "isal_adler32")
for _name in ("isal_inflate_stateless", "isal_adler32") if _HAS_C_FUNCTIONS else ():
    llvmlite.binding.add_symbol(_name, ctypes.cast(_ISAL[_name], ctypes.c_void_p).value)
_inflate = types.ExternalFunction("isal_inflate_stateless", types.int32(types.uintp))
_adler32 = types.ExternalFunction(
    "isal_adler32", types.uint32(types.uint32, types.uintp, types.uint64)
)
# The public fields of ISA-L's `struct inflate_state`, and ample room for its tables.
_STATE = np.dtype(
    {
        "names": ["next_out", "avail_out", "total_out", "next_in", "avail_in"],
        "formats": ["u8", "u4", "u4", "u8", "u4"],
        "offsets": [0, 8, 12, 16, 32],
        "itemsize": 2**18,
    }
)


def decode_into(frames: pa.Array, pixels: Array) -> int:
    """Decodes `frames` into `pixels`, `[N, H, W]` or `[N, H, W, C]`, and returns how many it did.

    It stops at a frame that is not sound, or whose header differs from the first one's.
    """
    header, height = frames[0].as_py()[:_HEADER], pixels.shape[1]
    depth, channels, interlaced = header[24], _CHANNELS.get(header[25]), header[28]
    if not _HAS_C_FUNCTIONS or depth != 8 or interlaced or channels != pixels[0, 0, 0].size:
        return 0
    offsets = np.frombuffer(frames.buffers()[1], np.int64)[frames.offset :][: len(frames) + 1]
    # Numba would compile once for read-only arrays, and again for others.
    data = np.frombuffer(memoryview(frames.buffers()[2]).toreadonly(), np.uint8)
    rows = pixels.reshape(len(pixels), height, -1)
    # Each row starts with the number of its filter.
    filtered = np.empty(pixels[0].size + height, np.uint8)
    return int(_decode_all(np.zeros(1, _STATE), offsets.copy(), data, filtered, rows, channels))


@kernel
def _decode_all(
    states: Array, offsets: Array, data: Array, filtered: Array, pixels: Array, channels: int
) -> int:
    """Inflates and unfilters each frame, and returns how many were accepted."""
    state = states[0]
    for frame in range(len(offsets) - 1):
        start, end = offsets[frame], offsets[frame + 1] - _TRAILER
        if (
            end <= start + _STREAM
            or word(data, start + _NAME) & 0xFFFFFFFF != _IDAT
            or word(data, end + 12) & 0xFFFFFFFF != _IEND
        ):
            return frame
        for byte in (0, 8, 16, 24, _HEADER - 8):
            if word(data, start + byte) != word(data, offsets[0] + byte):
                return frame
        state.next_in, state.avail_in = data[start + _STREAM :].ctypes.data, end - start - _STREAM
        state.next_out, state.avail_out = filtered.ctypes.data, len(filtered)
        if _inflate(states.ctypes.data) or state.avail_out or state.avail_in:
            return frame
        checksum = np.int64(0)
        for byte in range(end, end + 4):
            checksum = checksum << 8 | np.int64(data[byte])
        if checksum != _adler32(1, filtered.ctypes.data, len(filtered)):
            return frame
        if not _unfilter(filtered, pixels[frame], channels):
            return frame
    return len(offsets) - 1


@kernel
def _unfilter(filtered: Array, pixels: Array, channels: int) -> bool:
    """Undoes one frame's row filters into `[H, W * C]` pixels. False for an unknown filter."""
    height, width = pixels.shape
    for y in range(height):
        source, row, above = y * (width + 1) + 1, y * width, (y - 1) * width
        kind = filtered[at(source - 1)]
        if kind > _PAETH:
            return False
        if kind == _UP and y and width >= 16:
            for x in range(0, width, 16):
                # The last sixteen may overlap those before them.
                x = min(x, width - 16)
                add_sixteen(pixels, row + x, pixels, above + x, filtered, source + x)
            continue
        for channel in range(channels):
            x, left, corner = channel, np.int64(0), np.int64(0)
            while x < width:
                # Most of a grey game frame is just as its filter predicts, eight pixels on end.
                if channels == 1 and x + 8 <= width and not word(filtered, source + x):
                    ups = word(pixels, above + x) if y else 0
                    if kind == _SUB or (kind == _PAETH and ups == corner * _EACH_BYTE):
                        set_word(pixels, row + x, left * _EACH_BYTE)
                        x += 8
                        continue
                    if kind == _PAETH and left == corner:
                        set_word(pixels, row + x, ups)
                        left = corner = np.int64(ups >> 56 & 255)
                        x += 8
                        continue
                up = np.int64(pixels[at(y - 1), at(x)]) if y else np.int64(0)
                change = np.int64(filtered[at(source + x)])
                left, corner = (_predict(kind, left, up, corner) + change) & 255, up
                pixels[at(y), at(x)] = left
                x += channels
    return True


@kernel
def _predict(kind: int, left: int, up: int, corner: int) -> int:
    """The byte that filter `kind` predicts from its three neighbours."""
    if kind == _PAETH:
        to_left, to_up = abs(up - corner), abs(left - corner)
        to_corner = abs(left + up - 2 * corner)
        if to_left <= to_up and to_left <= to_corner:
            return left
        return up if to_up <= to_corner else corner
    if kind == _AVERAGE:
        return (left + up) >> 1
    return left if kind == _SUB else up if kind == _UP else 0
