"""Bilinear resizing of 8-bit planes, with no float copy of them."""

import numpy as np

from offline_rl.kernels import Array, at, kernel


def bilinear(pictures: Array, height: int, width: int, offset: float) -> Array:
    """Resizes the last two axes as torch's `interpolate` does, adds `offset`, and rounds down."""
    planes = np.ascontiguousarray(pictures).reshape(-1, *pictures.shape[-2:])
    out = np.empty((len(planes), height, width), np.uint8)
    rows, columns = _neighbours(planes.shape[1], height), _neighbours(planes.shape[2], width)
    line = np.empty(planes.shape[2] + 1, np.float32)
    _resize(planes, out, *rows, *columns, line, np.float32(offset))
    return out.reshape(*pictures.shape[:-2], height, width)


def _neighbours(old_size: int, new_size: int) -> tuple[Array, Array]:
    """For each new pixel: the old one before its centre, and the weight of the one after that."""
    # Rounded to float32 where torch rounds.
    scale = np.float32(old_size) / np.float32(new_size)
    centres = ((np.arange(new_size) + 0.5) * scale - 0.5).astype(np.float32).clip(0, old_size - 1)
    return centres.astype(np.uint32), centres % 1


@kernel
def _resize(
    planes: Array, out: Array, tops: Array, downs: Array, lefts: Array, rights: Array,
    line: Array, offset: float,
) -> None:  # fmt: skip
    """Blends two rows into `line`, and then neighbours along `line` into a row of `out`.

    `tops` and `downs` are the rows' `_neighbours`, and `lefts` and `rights` the columns'.
    """
    height, width = planes.shape[1:]
    line[width] = 0
    for plane in range(len(planes)):
        for y in range(len(tops)):
            top, bottom = planes[plane, tops[y]], planes[plane, min(tops[y] + 1, height - 1)]
            down, row = downs[y], out[plane, y]
            for x in range(width):
                upper = np.float32(top[x])
                line[x] = upper + down * (np.float32(bottom[x]) - upper)
            for x in range(len(lefts)):
                left, right = line[lefts[x]], line[at(lefts[x] + 1)]
                row[x] = np.int32(left + rights[x] * (right - left) + offset)
