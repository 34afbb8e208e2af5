"""Resizing of 8-bit pictures, with no float copy of them."""

from typing import Any, NamedTuple

import numpy as np

from offline_rl.kernels import Array, at, summing_kernel
from offline_rl.kernels.wide import blend_colours


class Taps(NamedTuple):
    """Along one axis: for each new pixel, the first old one that it blends, and their weights."""

    # `[new]`
    firsts: Array
    # `[new, taps]`
    weights: Array

    @staticmethod
    def of(shares: Array) -> "Taps":
        """From `[old, new]`, the share of each old pixel in each new one."""
        count = int((shares != 0).sum(0).max())
        firsts = (shares != 0).argmax(0).clip(max=len(shares) - count)
        weights = np.take_along_axis(shares, firsts + np.arange(count)[:, None], 0)
        return Taps(firsts.astype(np.uint32), np.ascontiguousarray(weights.T, np.float32))


def resized(pictures: Array, rows: Taps, columns: Taps, offset: float) -> Array:
    """Blends the pixels of `[N, C, H, W]` pictures, adds `offset`, and rounds down."""
    count, channels, height, width = pictures.shape
    # A camera's pictures lie in memory with their channels last, and are read as they lie.
    lines = pictures.transpose(0, 2, 3, 1)
    if channels != 3 or not lines.flags.c_contiguous:
        lines, channels = np.ascontiguousarray(pictures), 1
    lines = lines.reshape(-1, height, width * channels)
    size = len(rows.firsts), len(columns.firsts)
    out = np.empty((len(lines), channels, *size), np.uint8)
    # Each has a spare number at its end, for `blend_colours`.
    wide, narrow = (np.zeros(side * channels + 1, np.float32) for side in (width, size[1]))
    # A tuple's length is a part of its type, so Numba unrolls the loops over these.
    counts = [(0,) * n for n in (rows.weights.shape[1], columns.weights.shape[1], channels)]
    across = columns.firsts, columns.weights.reshape(-1)
    _resize(lines, out, *rows, *across, wide, narrow, np.float32(offset), *counts)
    return out.reshape(count, -1, *size)


@summing_kernel
def _resize(
    pictures: Array, out: Array, tops: Array, downs: Array, lefts: Array, rights: Array,
    wide: Array, narrow: Array, offset: float, row_taps: Any, column_taps: Any, channels: Any,
) -> None:  # fmt: skip
    """Blends old rows into `wide`, and its neighbouring pixels into `narrow`, a row of `out`."""
    for number in range(len(pictures)):
        picture, planes = pictures[number], out[number]
        for y in range(len(tops)):
            top, weights = tops[y], downs[y]
            for x in range(picture.shape[1]):
                total = np.float32(0)
                for tap in range(len(row_taps)):
                    total += weights[tap] * np.float32(picture[at(top + tap), at(x)])
                wide[at(x)] = total
            for x in range(len(lefts)):
                left, first = lefts[at(x)], x * len(column_taps)
                if len(channels) == 3:
                    blend_colours(narrow, 3 * x, wide, 3 * left, rights, first, column_taps)
                else:
                    total = np.float32(0)
                    for tap in range(len(column_taps)):
                        total += rights[at(first + tap)] * wide[at(left + tap)]
                    narrow[at(x)] = total
            for x in range(len(lefts)):
                for channel in range(len(channels)):
                    blended = narrow[at(len(channels) * x + channel)]
                    planes[channel, at(y), at(x)] = np.int32(blended + offset)
