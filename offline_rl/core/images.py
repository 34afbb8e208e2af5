"""PNG and JPEG columns: one image a row, or a fixed-size list of them."""

import io
import logging
import math

import imagecodecs
import numpy as np
import pyarrow as pa
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from offline_rl.core import limits
from offline_rl.core.errors import BadRowError, is_system_fault
from offline_rl.core.specs import Array, Spec

PNG = b"\x89PNG\r\n\x1a\n"
JPEG = b"\xff\xd8\xff"
_JPEG_SCAN = b"\xff\xda"
_JPEG_END = b"\xff\xd9"
# A PNG's first bytes give its size and type.
_PNG_HEADER_BYTES = 33
# Frames are decoded in groups, and an unusual one sends the rest of its group to libpng.
_GROUP_FRAMES = 4096
# Fewer frames than this are not worth loading Numba for.
_MIN_FRAMES_FOR_KERNEL = 16

# libpng logs this for every interlaced frame, and decodes it correctly.
logging.getLogger("imagecodecs").addFilter(lambda record: "Interlace" not in record.getMessage())


def frames_per_row(column: pa.Array) -> tuple[int, ...]:
    return (column.type.list_size,) if pa.types.is_fixed_size_list(column.type) else ()


def frames(column: pa.Array) -> pa.Array:
    return column.flatten() if frames_per_row(column) else column


def is_image_column(column: pa.Array) -> bool:
    # More than one row is looked at, so that a damaged first image is reported as such.
    first = frames(column[:4]).to_pylist()
    return any(frame.startswith((PNG[:4], JPEG)) for frame in first)


def image_spec(column: pa.Array) -> Spec:
    try:
        pixels = decode_one(frames(column[:1])[0].as_py())
    except Exception as error:
        raise _broken(0, error) from error
    return Spec(frames_per_row(column) + pixels.shape, pixels.dtype.name, "image")


def decode_one(frame: bytes) -> Array:
    """Decodes one PNG or JPEG: to `[H, W]` if it is grey, and else to `[H, W, C]`."""
    # These read only the header. `Image.open` would also warn of sizes that are refused below.
    header = PngImageFile if frame.startswith(PNG) else JpegImageFile
    width, height = header(io.BytesIO(frame)).size
    if width * height > limits.IMAGE_PIXELS:
        raise ValueError(f"{width}x{height} is past the limit of {limits.IMAGE_PIXELS:,} pixels")
    if frame.startswith(JPEG) and _JPEG_END not in frame[max(0, frame.rfind(_JPEG_SCAN)) :]:
        # libjpeg would make the missing part grey, and say nothing.
        raise ValueError("the JPEG is cut off")
    decoder = imagecodecs.png_decode if frame.startswith(PNG) else imagecodecs.jpeg8_decode
    return np.asarray(decoder(frame))


def decode(column: pa.Array, spec: Spec) -> Array:
    """Decodes every row into one array. Each must have the shape that `spec` gives."""
    stack = frames_per_row(column)
    encoded = frames(column)
    pixels = np.empty((len(encoded), *spec.shape[len(stack) :]), spec.dtype)
    for start in range(0, len(encoded), _GROUP_FRAMES):
        group = slice(start, start + _GROUP_FRAMES)
        try:
            _decode_group(encoded[group], pixels[group])
        except BadRowError as error:
            raise BadRowError((start + error.row) // math.prod(stack), error.problem) from error
    return pixels.reshape(len(column), *spec.shape)


def _decode_group(encoded: pa.Array, pixels: Array) -> None:
    # This checks the first frame's size and type. The kernel takes only frames with its header.
    _decode_each(encoded[:1], pixels, 0)
    done = 1
    if len(encoded) >= _MIN_FRAMES_FOR_KERNEL and encoded[0].as_py().startswith(PNG):
        from offline_rl.kernels import png

        done = png.decode_into(encoded, pixels)
    _decode_each(encoded[done:], pixels, done)


def _decode_each(encoded: pa.Array, pixels: Array, start: int) -> None:
    checked_header = None
    for index, frame in enumerate(encoded.to_pylist(), start):
        out = pixels[index]
        try:
            # A header that has been checked needs no second check.
            if frame[:_PNG_HEADER_BYTES] == checked_header:
                imagecodecs.png_decode(frame, out=out)
                continue
            image = decode_one(frame)
            if (image.shape, image.dtype) != (out.shape, out.dtype):
                raise ValueError(f"it is {list(image.shape)}, but others are {list(out.shape)}")
            out[...] = image
            checked_header = frame[:_PNG_HEADER_BYTES] if frame.startswith(PNG) else None
        except Exception as error:
            raise _broken(index, error) from error


def encode(pixels: Array) -> pa.Array:
    return pa.array([imagecodecs.png_encode(frame) for frame in pixels], pa.large_binary())


def _broken(row: int, error: Exception) -> Exception:
    """The error to raise for a row that failed to decode. A fault of the system stays as it is."""
    if is_system_fault(error):
        return error
    return BadRowError(row, f"expected a PNG or JPEG image, but cannot decode it ({error})")
