"""Resizing of 8-bit pictures, with no float copy of them."""

from typing import Any, NamedTuple

import numpy as np

from offline_rl.kernels import Array, at, summing_kernel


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
    line = np.empty(width * channels, np.float32)
    # A tuple's length is a part of its type, so Numba unrolls the loops over these.
    counts = [(0,) * n for n in (rows.weights.shape[1], columns.weights.shape[1], channels)]
    _resize(lines, out, *rows, *columns, line, np.float32(offset), *counts)
    return out.reshape(count, -1, *size)


@summing_kernel
def _resize(
    pictures: Array, out: Array, tops: Array, downs: Array, lefts: Array, rights: Array,
    line: Array, offset: float, row_taps: Any, column_taps: Any, channels: Any,
) -> None:  # fmt: skip
    """Blends old rows into `line`, and then neighbours along `line` into a row of `out`."""
    for number in range(len(pictures)):
        picture, planes = pictures[number], out[number]
        for y in range(len(tops)):
            top, weights = tops[y], downs[y]
            for x in range(len(line)):
                total = np.float32(0)
                for tap in range(len(row_taps)):
                    total += weights[tap] * np.float32(picture[at(top + tap), at(x)])
                line[at(x)] = total
            for x in range(len(lefts)):
                if len(channels) == 3:
                    red = green = blue = np.float32(offset)
                    for tap in range(len(column_taps)):
                        old, weight = at(3 * (lefts[at(x)] + tap)), rights[at(x), tap]
                        red += weight * line[old]
                        green += weight * line[old + at(1)]
                        blue += weight * line[old + at(2)]
                    planes[0, at(y), at(x)] = np.int32(red)
                    planes[1, at(y), at(x)] = np.int32(green)
                    planes[2, at(y), at(x)] = np.int32(blue)
                else:
                    total = np.float32(offset)
                    for tap in range(len(column_taps)):
                        total += rights[at(x), tap] * line[at(lefts[at(x)] + tap)]
                    planes[0, at(y), at(x)] = np.int32(total)
