"""LeRobot's depth cameras. Their pictures are TIFF or 16-bit PNG files in the table."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from offline_rl.core import limits
from offline_rl.core.errors import BadRowError
from offline_rl.core.specs import Array
from offline_rl.data.formats.lerobot.metadata import Metadata
from offline_rl.data.options import ReadOptions


def is_marked(feature: Mapping[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info") or {}
    return bool(details.get("video.is_depth_map") or details.get("is_depth_map"))


def is_picture(key: str, meta: Metadata) -> bool:
    """Whether the key holds depth as pictures, and not as video or as arrays."""
    if key not in meta.of_type("image"):
        return False
    shape = meta.features[key].get("shape") or ()
    has_one_channel = len(shape) == 2 or 1 in shape
    return is_marked(meta.features[key]) or ("depth" in key and has_one_channel)


def decode(cells: pa.ChunkedArray, place: str, options: ReadOptions) -> Array:
    """An episode's pictures as float32 `[T, H, W, C]`, in the units that they were stored in."""
    first = _decode_row(cells, 0)
    options.require_room(len(cells) * first.nbytes, place)
    pictures = np.empty((len(cells), *first.shape), np.float32)
    for row in range(len(cells)):
        picture = _decode_row(cells, row)
        if picture.shape != first.shape:
            raise BadRowError(row, f"expected {list(first.shape)}, not {list(picture.shape)}")
        pictures[row] = picture
    return pictures


def _decode_row(cells: pa.ChunkedArray, row: int) -> Array:
    try:
        picture = Image.open(io.BytesIO(cells[row]["bytes"].as_py()), formats=("TIFF", "PNG"))
        limits.check_picture("depth", picture.size)
        return np.atleast_3d(np.asarray(picture, np.float32))
    except (OSError, TypeError, ValueError, Image.DecompressionBombError) as error:
        raise BadRowError(row, f"expected a TIFF or PNG picture ({error})") from error
