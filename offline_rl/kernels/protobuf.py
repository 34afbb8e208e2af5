"""Finds one field in many protobuf messages at once."""

from typing import NamedTuple

import numpy as np

from offline_rl.kernels import Array, kernel

_VARINT, _EIGHT_BYTES, _DELIMITED, _FOUR_BYTES = 0, 1, 2, 5


class Spans(NamedTuple):
    """Ranges of a byte array, each with the index of the record that it is in."""

    record: Array
    start: Array
    end: Array


def field(data: Array, messages: Spans, number: int) -> Spans:
    """The content of each occurrence of this field, in order."""
    spans = np.empty((3, len(messages.start)), np.int64)
    while (count := _find(data, *messages, number, spans)) > spans.shape[1]:
        spans = np.empty((3, count), np.int64)
    if count < 0:
        raise ValueError("a field runs past the end of its message")
    return Spans(*spans[:, :count])


def integers(data: Array, spans: Spans) -> Array:
    """The one int64 that each span holds."""
    values = np.empty(len(spans.start), np.int64)
    if not _read_integers(data, spans.start, spans.end, values):
        raise ValueError("a list holds more or fewer whole numbers than one")
    return values


@kernel
def _varint(data: Array, position: int, end: int) -> tuple[np.int64 | int, int]:
    """The varint at `position`, and the position after it: past `end` if it is cut off."""
    value = np.int64(0)
    for index in range(min(10, end - position)):
        byte = np.int64(data[position + index])
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    return 0, end + 1


@kernel
def _find(data: Array, record: Array, starts: Array, ends: Array, number: int, spans: Array) -> int:
    """Counts the occurrences of field `number`, or returns -1 if a message is malformed.

    The record, start and end of as many as fit are written to `spans`, which is `[3, N]`.
    """
    count = 0
    for message in range(len(starts)):
        position, end = starts[message], ends[message]
        while position < end:
            tag, start = _varint(data, position, end)
            if tag & 7 == _DELIMITED:
                size, start = _varint(data, start, end)
            elif tag & 7 == _VARINT:
                size = _varint(data, start, end)[1] - start
            else:
                size = 4 if tag & 7 == _FOUR_BYTES else 8 if tag & 7 == _EIGHT_BYTES else -1
            if tag < 8 or not 0 <= size <= end - start:
                return -1
            position = start + size
            if tag >> 3 == number:
                if count < spans.shape[1]:
                    spans[0, count] = record[message]
                    spans[1, count], spans[2, count] = start, position
                count += 1
    return count


@kernel
def _read_integers(data: Array, starts: Array, ends: Array, values: Array) -> bool:
    """Fills `values`. False if a span is not exactly one varint."""
    for index in range(len(starts)):
        values[index], position = _varint(data, starts[index], ends[index])
        if position != ends[index]:
            return False
    return True
