"""Finds which of a convolution's windows hold the same bytes."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from offline_rl.kernels import Array, kernel
from offline_rl.kernels.wide import differ_in_thirty_two, word

_WORD, _VECTOR = 8, 32
# Odd, and with its bits well mixed: 2**64 over the golden ratio.
_MIXER = np.int64(-7046029254386353131)
# The first pictures repeat little, so this share of all windows may be new before any repeats.
_HEAD_START = 1 / 16


class Windows(NamedTuple):
    # `[D, size * size * C]`: each distinct window, once.
    distinct: Array
    # `[N, H', W']`: for each window, its row in `distinct`.
    rows: Array


class _Layout(NamedTuple):
    """Where the pieces of a window lie, in bytes from its start."""

    words: Array
    # The same in wider pieces, which are compared faster. Empty if a line is too short for one.
    vectors: Array


def find_distinct(pictures: Array, size: int, stride: int, most_share: float) -> Windows | None:
    """The windows of `[N, H, W, C]` pictures. None as soon as too many prove distinct."""
    pictures = np.ascontiguousarray(pictures)
    count, height, width, channels = pictures.shape
    pixel_bytes = channels * pictures.itemsize
    line_bytes = width * pixel_bytes
    span = size * pixel_bytes
    if span < _WORD:
        return None

    layout = _Layout(*(_pieces(size, line_bytes, span, each) for each in (_WORD, _VECTOR)))
    tops = np.arange(0, height - size + 1, stride)
    lefts = np.arange(0, width - size + 1, stride)
    corners = np.add.outer(tops * line_bytes, lefts * pixel_bytes).ravel()

    data = pictures.reshape(-1).view(np.uint8)
    rows = np.empty((count, len(corners)), np.int64)
    starts = np.empty(rows.size, np.int64)
    table = np.zeros(1 << rows.size.bit_length(), np.int32)
    found = _number_windows(data, corners, layout, most_share, table, starts, rows)
    if found < 0:
        return None

    last_start = len(data) - (size - 1) * line_bytes - span
    from_any_byte = as_strided(data, (last_start + 1, size, span), (1, line_bytes, 1))
    distinct = from_any_byte[starts[:found]].reshape(found, -1).view(pictures.dtype)
    return Windows(distinct, rows.reshape(count, len(tops), len(lefts)))


def _pieces(lines: int, line_bytes: int, span: int, piece: int) -> Array:
    """Offsets of pieces that cover `span` bytes of each line. A line's last two may overlap."""
    if span < piece:
        return np.empty(0, np.int64)
    in_line = np.minimum(np.arange(0, span, piece), span - piece)
    return np.add.outer(np.arange(lines) * line_bytes, in_line).ravel()


@kernel
def _are_equal(data: Array, first: int, second: int, layout: _Layout) -> bool:
    differ = False
    if len(layout.vectors):
        for offset in layout.vectors:
            differ |= differ_in_thirty_two(data, first + offset, data, second + offset)
    else:
        for offset in layout.words:
            differ |= word(data, first + offset) != word(data, second + offset)
    return not differ


@kernel
def _hash(data: Array, start: int, words: Array) -> int:
    mixed = 0
    for offset in words:
        mixed = (mixed ^ word(data, start + offset)) * _MIXER
        mixed ^= mixed >> 32
    return mixed


@kernel
def _number_windows(
    data: Array,
    corners: Array,
    layout: _Layout,
    most_share: float,
    table: Array,
    starts: Array,
    rows: Array,
) -> int:
    """Fills `rows`, and `starts` with where each distinct window first lies. Gives their number.

    `table` is a hash table of rows, counted from 1.
    """
    picture_bytes = len(data) // len(rows)
    found = 0
    for picture in range(len(rows)):
        for place in range(len(corners)):
            start = picture * picture_bytes + corners[place]
            # Most windows are background, as in the picture before, and need no hash.
            if picture and _are_equal(data, start, start - picture_bytes, layout):
                rows[picture, place] = rows[picture - 1, place]
                continue
            slot = _hash(data, start, layout.words) & (len(table) - 1)
            while table[slot] and not _are_equal(data, start, starts[table[slot] - 1], layout):
                slot = (slot + 1) & (len(table) - 1)
            if not table[slot]:
                starts[found] = start
                found += 1
                table[slot] = found
            rows[picture, place] = table[slot] - 1
        if found > most_share * (picture + 1) * len(corners) + _HEAD_START * rows.size:
            return -1
    return found
