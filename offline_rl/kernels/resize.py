"""Resizing of 8-bit pictures, with no float copy of them."""

from typing import NamedTuple

import numpy as np

from offline_rl.kernels import Array, at, kernel


class Taps(NamedTuple):
    """Along one axis: for each new pixel, the first old one that it blends, and their weights."""

    # `[new]`
    firsts: Array
    # `[taps, new]`
    weights: Array

    @staticmethod
    def of(shares: Array) -> "Taps":
        """From `[old, new]`, the share of each old pixel in each new one."""
        count = int((shares != 0).sum(0).max())
        firsts = (shares != 0).argmax(0).clip(max=len(shares) - count)
        weights = np.take_along_axis(shares, firsts + np.arange(count)[:, None], 0)
        return Taps(firsts.astype(np.uint32), np.ascontiguousarray(weights, np.float32))


def resized(pictures: Array, rows: Taps, columns: Taps, offset: float) -> Array:
    """Blends the pixels of `[N, C, H, W]` pictures, adds `offset`, and rounds down."""
    count, channels, height, width = pictures.shape
    # A camera's pictures lie in memory with their channels last, and are read as they lie.
    lines = pictures.transpose(0, 2, 3, 1)
    if not lines.flags.c_contiguous:
        lines, channels = np.ascontiguousarray(pictures), 1
    lines = lines.reshape(-1, height, width * channels)
    size = len(rows.firsts), len(columns.firsts)
    out = np.empty((len(lines), channels, *size), np.uint8)
    line = np.empty(width * channels, np.float32)
    band = np.empty((width * channels, size[0]), np.float32)
    sums = np.empty(size[0], np.float32)
    _resize(lines, out, *rows, *columns, line, band, sums, np.float32(offset))
    return out.reshape(count, -1, *size)


@kernel
def _resize(
    pictures: Array, out: Array, tops: Array, downs: Array, lefts: Array, rights: Array,
    line: Array, band: Array, sums: Array, offset: float,
) -> None:  # fmt: skip
    """Blends rows into `band`, which is turned so that its columns can be blended as rows too."""
    _, channels, height, width = out.shape
    for number in range(len(pictures)):
        for y in range(height):
            for x in range(len(line)):
                line[x] = 0
            for tap in range(len(downs)):
                old, weight = pictures[number, at(tops[y] + tap)], downs[tap, y]
                for x in range(len(line)):
                    line[x] += weight * np.float32(old[x])
            for x in range(len(line)):
                band[x, y] = line[x]
        for x in range(width):
            for channel in range(channels):
                for y in range(height):
                    sums[y] = offset
                for tap in range(len(rights)):
                    old, weight = band[at((lefts[x] + tap) * channels + channel)], rights[tap, x]
                    for y in range(height):
                        sums[y] += weight * old[y]
                plane = out[number, channel]
                for y in range(height):
                    plane[y, x] = np.int32(sums[y])
